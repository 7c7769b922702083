"""Run by .ci/arm, where the native library is the Arm build on the processor that QEMU_CPU names."""

import os

from jax_engine.kernels.cpu.backend import CpuBackend

BEST = {"cortex-a53": "portable", "neoverse-n1": "neon_dotprod"}


def test_the_dot_product_extension_is_chosen_only_where_the_processor_has_it():
    assert CpuBackend.from_environment().instruction_set == BEST[os.environ["QEMU_CPU"]]
