"""The arrays that each format of weights has as a `Quantized`."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_engine.kernels.quantized import Quantized

ROW = -1  # as a group's size, all the columns


class Form(NamedTuple):
    """`beside` names the arrays that go with the scales. `coarse` is the type and the group of coarse scales."""

    encoding: str
    bits: int
    group: int
    scales: Any
    beside: tuple[str, ...] = ()
    coarse: tuple[Any, int] | None = None

    def shapes(self, *shape):
        *outer, inputs = shape

        def by_group(dtype, group):
            return jax.ShapeDtypeStruct((*outer, -(-inputs // size(group))), dtype)

        def size(group):
            return inputs if group == ROW else group

        codes = jax.ShapeDtypeStruct((*outer, inputs * self.bits // 8), jnp.uint8)
        scales = by_group(self.scales, self.group)
        matrix = Quantized(codes, scales, None, None, self.bits, size(self.group), inputs, self.encoding)
        if self.coarse:
            matrix = replace(matrix, coarse_scales=by_group(*self.coarse), coarse_group=size(self.coarse[1]))
        arrays = {"zeros": by_group(jnp.uint8, self.group), "offsets": scales, "coarse_offsets": matrix.coarse_scales}
        return replace(matrix, **{name: arrays[name] for name in self.beside})


_BOTH_OFFSETS = "offsets", "coarse_offsets"
_K = jnp.float16, 256

PUBLISHED = {
    "fp8": Form("fp8", 8, ROW, jnp.float32),
    "block_fp8": Form("fp8", 8, 128, jnp.float32),
    "mxfp4": Form("fp4", 4, 32, jnp.float8_e8m0fnu),
    "nvfp4": Form("fp4", 4, 16, jnp.float8_e4m3fn, coarse=(jnp.float32, ROW)),
    "q4_0": Form("integer", 4, 32, jnp.float16),
    "q4_1": Form("integer", 4, 32, jnp.float16, ("offsets",)),
    "q5_0": Form("integer", 5, 32, jnp.float16),
    "q5_1": Form("integer", 5, 32, jnp.float16, ("offsets",)),
    "q8_0": Form("integer", 8, 32, jnp.float16),
    "q2_k": Form("integer", 2, 16, jnp.int8, _BOTH_OFFSETS, _K),
    "q3_k": Form("integer", 3, 16, jnp.int8, coarse=_K),
    "q4_k": Form("integer", 4, 32, jnp.int8, _BOTH_OFFSETS, _K),
    "q5_k": Form("integer", 5, 32, jnp.int8, _BOTH_OFFSETS, _K),
    "q6_k": Form("integer", 6, 16, jnp.int8, coarse=_K),
    "iq4_nl": Form("iq4", 4, 32, jnp.float16),
    "iq4_xs": Form("iq4", 4, 32, jnp.int8, coarse=_K),
}
FORMS = PUBLISHED | {
    "int4": Form("integer", 4, 32, jnp.bfloat16),
    "awq": Form("integer", 4, 128, jnp.float32, ("zeros",)),
    "int8": Form("integer", 8, 32, jnp.bfloat16),
}
