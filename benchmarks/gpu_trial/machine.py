"""The job that begins every command: what the machine is, and the ceilings of its card."""

import os
import platform
import shutil
import subprocess
from importlib import metadata

import jax
import jax.numpy as jnp

from benchmarks.gpu_trial.clock import seconds_of
from benchmarks.gpu_trial.random_arrays import noise
from benchmarks.gpu_trial.trial import Trial
from jax_engine.kernels.gpu.card import tile_table

_QUERY = "--query-gpu=driver_version,power.limit,clocks.max.sm,clocks.max.memory"


def describe_machine(trial: Trial) -> None:
    with trial.case("versions") as figures:
        device = jax.devices()[0]
        if device.platform != "gpu" and not trial.is_rehearsal:
            raise RuntimeError("JAX finds no GPU; install jax[cuda13], or pass --rehearse to try this on a CPU")
        card = trial.kernels().card
        versions = {package.name: package.version for package in metadata.distributions()}
        figures |= {
            "device": device.device_kind,
            "generation": card.generation,
            "multiprocessors": card.multiprocessors,
            "memory_stats": device.memory_stats(),
            "cores": os.cpu_count(),
            "python": platform.python_version(),
            "jax": jax.__version__,
            "packages": {name: versions[name] for name in versions if str(name).startswith(("jax", "flax", "nvidia"))},
            "tiles": tile_table(),
        }
    if "device" not in figures:
        return
    with trial.case("ceilings") as figures:
        side = trial.sizes.square
        square = noise("square", side, side)
        long = noise("long", 8 * side, side, dtype=jnp.float32)
        copy = jax.jit(jnp.negative)
        total = jax.jit(jnp.sum)
        product = jax.jit(jnp.dot)
        jax.block_until_ready(product(square, square))  # Loading cuBLAS may take longer than a turn is allowed.
        figures["copy_bytes_per_second"] = 2 * long.nbytes / seconds_of(trial, lambda: copy(long))
        figures["read_bytes_per_second"] = long.nbytes / seconds_of(trial, lambda: total(long))
        figures["flops_per_second"] = 2 * side**3 / seconds_of(trial, lambda: product(square, square))
    if shutil.which("nvidia-smi"):
        with trial.case("driver") as figures:
            figures["report"] = subprocess.check_output(["nvidia-smi", _QUERY, "--format=csv"], text=True, timeout=10)
