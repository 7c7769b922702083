"""Picks the back end once, at start-up."""

import logging

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.cpu.library import LibraryError
from jax_engine.kernels.interface import Backend
from jax_engine.kernels.xla.backend import XlaBackend

logger = logging.getLogger(__name__)


def choose_backend(name: str, platform: str) -> Backend:
    """A named back end that cannot run is an error. `auto` warns and takes XLA instead."""
    if name == "cpu" and platform != "cpu":
        raise ValueError(f"kernel_backend='cpu' cannot run on JAX's {platform} devices; set JAX_PLATFORMS=cpu")
    if name == "xla" or platform != "cpu":
        return XlaBackend()
    try:
        return CpuBackend.from_environment()
    except LibraryError as error:
        if name == "cpu":
            raise ValueError(f"kernel_backend='cpu' is unavailable: {error}") from error
        logger.warning("Using the XLA kernels, which are several times slower on a CPU: %s", error)
        return XlaBackend()
