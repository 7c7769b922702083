"""The GPU's packed layout of weights, which is the same on every card.

Matrices are concatenated and padded to whole panels of 64 outputs. The gate and up matrices are padded separately, so
that their panels pair up. Unquantised bfloat16 weights stay row-major, which cuBLAS reads too, and those of other types
keep XLA's layout.
"""

from dataclasses import replace
from itertools import accumulate
from operator import itemgetter
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.matmul import interleaving
from jax_engine.kernels.gpu.matmul.panels import BLOCK, PANEL, padded
from jax_engine.kernels.interface import Matrices, Packed
from jax_engine.kernels.quantized import Quantized, along_outputs, dequantize
from jax_engine.kernels.xla import linear as xla


def keeps_xla_layout(weights: Array | Quantized) -> bool:
    return not isinstance(weights, Quantized) and weights.dtype != jnp.bfloat16


def spans(packed: Packed) -> list[slice]:
    """Where each matrix lies among the joined outputs."""
    multiple = PANEL if packed.fusion.gated and not keeps_xla_layout(packed.weights) else 1
    starts = accumulate((-(-width // multiple) * multiple for width in packed.outputs), initial=0)
    return [slice(start, start + width) for start, width in zip(starts, packed.outputs, strict=False)]


def pack(matrices: Matrices) -> Packed:
    weights = matrices.weights
    if keeps_xla_layout(weights[0]):
        return xla.pack(matrices)

    def join(*parts: Array) -> Array:
        pieces = [padded(part, 0, PANEL) for part in parts] if matrices.fusion.gated else parts
        return padded(jnp.concatenate(pieces), 0, PANEL)

    joined = along_outputs(join, *weights)
    return Packed(
        interleaving.interleave(joined) if isinstance(joined, Quantized) else padded(joined, 1, BLOCK),
        join(*matrices.biases) if matrices.biases else None,
        weights[0].shape[1],
        tuple(weight.shape[0] for weight in weights),
        matrices.fusion,
    )


def _canonical(weights: Array | Quantized, inputs: int) -> Any:
    if isinstance(weights, Quantized):
        return replace(interleaving.deinterleave(weights), inputs=inputs)
    return weights[:, :inputs]


def unpack(packed: Packed) -> Matrices:
    if keeps_xla_layout(packed.weights):
        return xla.unpack(packed)
    joined = _canonical(packed.weights, packed.inputs)
    weights = tuple(along_outputs(itemgetter(span), joined) for span in spans(packed))
    biases = () if packed.bias is None else tuple(packed.bias[span] for span in spans(packed))
    return Matrices(weights, biases, packed.fusion)


def rows(ids: Int[Array, " tokens"], packed: Packed) -> Float[Array, "tokens inputs"]:
    if isinstance(packed.weights, Quantized):
        return dequantize(_canonical(interleaving.take_outputs(packed.weights, ids), packed.inputs))
    return xla.embed(ids, packed)[:, : packed.inputs]
