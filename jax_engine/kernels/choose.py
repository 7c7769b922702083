"""Picks the back end once, at start-up."""

import logging

import jax

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.cpu.library import LibraryError
from jax_engine.kernels.interface import Backend
from jax_engine.kernels.xla.backend import XlaBackend

logger = logging.getLogger(__name__)

_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}
_OLDEST_GPU = 8.0  # Earlier cards cannot multiply bfloat16.


class _UnsupportedGpuError(Exception):
    pass


def _check_gpu(device: jax.Device) -> None:
    if "rocm" in device.client.platform_version.lower():
        raise _UnsupportedGpuError(f"the GPU kernels are for NVIDIA's cards, and {device.device_kind} runs on ROCm")
    if float(device.compute_capability) < _OLDEST_GPU:
        raise _UnsupportedGpuError(
            f"the GPU kernels need compute capability {_OLDEST_GPU} (Ampere) or later, "
            f"and {device.device_kind} has {device.compute_capability}"
        )


def _native_backend(platform: str, device: jax.Device | None) -> Backend:
    # Importing Pallas is slow, so only the platforms that use it do.
    if platform == "gpu":
        if device is not None:
            _check_gpu(device)
        from jax_engine.kernels.gpu.backend import GpuBackend

        return GpuBackend()
    if platform == "tpu":
        from jax_engine.kernels.tpu.backend import TpuBackend

        return TpuBackend()
    return CpuBackend.from_environment() if platform == "cpu" else XlaBackend()


def choose_backend(name: str, platform: str, device: jax.Device | None = None) -> Backend:
    """A named back end that cannot run is an error. `auto` warns and takes XLA instead.

    Without `device`, a GPU is taken to be one that the kernels support.
    """
    if name == "xla":
        return XlaBackend()
    if name not in ("auto", platform):
        raise ValueError(
            f"kernel_backend={name!r} cannot run on JAX's {platform} devices; use kernel_backend='auto', "
            f"or set JAX_PLATFORMS={_JAX_PLATFORMS[name]} on a machine that has such a device"
        )
    try:
        return _native_backend(platform, device)
    except (LibraryError, _UnsupportedGpuError, ImportError) as error:  # A later JAX may drop a part of Pallas.
        if name != "auto":
            raise ValueError(f"kernel_backend={name!r} is unavailable: {error}") from error
        logger.warning("Using the XLA kernels, which are several times slower on a %s: %s", platform.upper(), error)
        return XlaBackend()
