"""The GPU back ends that tests run: this machine's card, or else interpreted sm_80, sm_90 and sm_100."""

import jax

from jax_engine.kernels.choose import HAS_MOSAIC
from jax_engine.kernels.gpu.card import Card

INTERPRETED = jax.default_backend() != "gpu"
GPUS = {}

if HAS_MOSAIC:
    from jax_engine.kernels.gpu.backend import GpuBackend

    if INTERPRETED:
        from tests.kernels import interpreter

        interpreter.install()
        # With few multiprocessors, a block takes several tasks even in a small test.
        GPUS = {f"gpu_sm_{major}0": GpuBackend(Card((major, 0), multiprocessors=4)) for major in (8, 9, 10)}
    else:
        GPUS = {"gpu": GpuBackend(Card.of(jax.devices()[0]))}
