"""What two runners must agree on, for a page that one computed to stand in for the other's."""

import hashlib
from collections import Counter
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt32

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.cpu.sources import source_hash
from jax_engine.runner.runner import Runner

_ROPE_POSITIONS = 4096  # This is not max_model_len, since workers may differ in that.


@jax.jit
def _checksum(weight: Array) -> UInt32[Array, ""]:
    """Each value is mixed with its index, so swapping two changes the sum. An integer sum is the same in any order."""
    mixed = lax.bitcast_convert_type(weight, f"uint{8 * weight.dtype.itemsize}").astype(jnp.uint32)
    for axis in range(weight.ndim):
        mixed = (mixed + lax.broadcasted_iota(jnp.uint32, weight.shape, axis)) * np.uint32(0x9E3779B1)
        mixed ^= mixed >> 15
    return mixed.sum(dtype=jnp.uint32)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def page_identity(runner: Runner) -> dict[str, str]:
    """The facts to compare, by name. This reads every weight once, on the device that holds it.

    The weights come last, so that a mismatch names its cause: most other differences change the packed weights too.
    """
    programs = runner.programs
    backend = programs.backend
    layouts = Counter(f"{pool.shape[1:]} of {pool.dtype}" for pool in jax.tree.leaves(runner.pools.layers))
    is_invariant = getattr(backend, "batch_invariant", False)  # The native CPU kernels ignore the setting.
    identity = {
        "the version of jaxlib": version("jaxlib"),
        "kernel_backend": backend.name,
        "the kernels that failed the self-check": str(list(getattr(backend, "failed", ()))),
        "batch_invariant": str(is_invariant),
        "tensor_parallel_size": str(programs.mesh.size),
        "block_size": str(programs.limits.block_size),
        "architecture": _digest(repr(programs.architecture).encode()),
        "the KV cache's scales": _digest(repr(sorted(programs.cache.scales.items())).encode()),
        "page layout": ", ".join(f"{count} x {layout}" for layout, count in layouts.items()),
        "the window group's window": str(programs.limits.window),
    }
    # Workers that do not promise the same bits may mix kinds of device.
    if is_invariant:
        identity["the kind of device"] = programs.mesh.devices.flat[0].device_kind
    if isinstance(backend, CpuBackend):
        identity["JAX_ENGINE_CPU_ISA"] = backend.instruction_set
        identity["the native kernels' source"] = source_hash()[:16]
    if is_invariant or isinstance(backend, CpuBackend):
        ropes = [rope.table(_ROPE_POSITIONS) for rope in programs.architecture.ropes]
        identity["NumPy's rounding of RoPE"] = _digest(b"".join(table.tobytes() for table in ropes))
    weights = [*runner.weights, *jax.tree.leaves(runner.store.placed().image_encoder)]
    checksums = [int(_checksum(weight)) for weight in weights]
    identity["weights"] = _digest(repr(checksums).encode())
    return identity
