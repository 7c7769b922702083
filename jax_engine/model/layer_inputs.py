"""Per-layer inputs: a second, small embedding of each token for every layer, which that layer adds to its output."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jax_engine.kernels.interface import Fusion
from jax_engine.model.architecture import Architecture, LayerInputs
from jax_engine.model.layers import Linear, Norm
from jax_engine.model.operations import Hidden, Operations


class LayerEmbedding(nnx.Module):
    """Makes every layer's input at once, from a table and from a projection of the token's main embedding."""

    def __init__(self, architecture: Architecture, kind: LayerInputs, dtype: DTypeLike) -> None:
        all_layers = len(architecture.layers) * kind.width
        self.kind = kind
        self.table = Linear(all_layers, [kind.vocabulary], "vocabulary", dtype)
        self.projection = Linear(architecture.width, [all_layers], "none", dtype)
        self.norm = Norm(kind.width, architecture.norm)

    def __call__(
        self, tokens: Int[Array, "*tokens"], embedded: Hidden, ops: Operations
    ) -> Float[Array, "*tokens layers input_width"]:
        by_layer = (*tokens.shape, -1, self.kind.width)
        looked_up = ops.embed(tokens, self.table).astype(jnp.float32) * self.kind.width**0.5
        projected = ops.linear(embedded, self.projection)[0] * embedded.shape[-1] ** -0.5
        normed, _ = ops.norm(projected.reshape(by_layer), None, self.norm)
        return (looked_up.reshape(by_layer) + normed) * 0.5**0.5


class LayerInputGate(nnx.Module):
    """Gates one layer's input by the residual stream, and makes an update of it. Every device has it whole."""

    def __init__(self, architecture: Architecture, kind: LayerInputs, dtype: DTypeLike) -> None:
        activation = Fusion(architecture.mlp_fusion.activation)
        self.gate = Linear(architecture.width, [kind.width], "none", dtype, fusion=activation)
        self.output = Linear(kind.width, [architecture.width], "none", dtype)
        self.output_norm = Norm(architecture.width, architecture.norm)

    def __call__(self, hidden: Hidden, layer_input: Float[Array, "*tokens input_width"], ops: Operations) -> Hidden:
        (gates,) = ops.linear(hidden, self.gate)
        (output,) = ops.linear((gates * layer_input).astype(hidden.dtype), self.output)
        return ops.norm(output, None, self.output_norm)[0]
