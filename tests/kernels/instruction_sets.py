"""The instruction sets on which tests run the native CPU kernels."""

import jax

from jax_engine.kernels.cpu.library import supported_instruction_sets

NATIVE = supported_instruction_sets() if jax.default_backend() == "cpu" else ()
