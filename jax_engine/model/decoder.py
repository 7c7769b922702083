"""The one decoder that every family runs on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jax_engine.model.architecture import Architecture, Experts, LayerKind
from jax_engine.model.layers import Linear, Norm
from jax_engine.model.mixers.attention import Attention
from jax_engine.model.operations import DenseOperations, Hidden, Operations, Residual


def _optional_norm(hidden: Hidden, norm: Norm | None, ops: Operations) -> Hidden:
    return hidden if norm is None else ops.norm(hidden, None, norm)[0]


class Mlp(nnx.Module):
    """An MLP, or a stack of `experts` of them. If it is gated, `up` holds the gate's matrix and then the other."""

    def __init__(self, architecture: Architecture, width: int, dtype: DTypeLike, experts: int = 0) -> None:
        bias = architecture.mlp_bias
        fusion = architecture.mlp_fusion
        widths = [width, width] if fusion.gated else [width]
        self.up = Linear(architecture.width, widths, "outputs", dtype, bias=bias, fusion=fusion, experts=experts)
        self.down = Linear(width, [architecture.width], "inputs", dtype, bias=bias, experts=experts)

    def __call__(self, hidden: Hidden, update: Hidden, norm: Norm, ops: Operations) -> Residual:
        (inner,), hidden = ops.norm_and_linear(hidden, update, norm, self.up)
        return hidden, ops.linear(inner, self.down)[0]


class Mixture(nnx.Module):
    """A mixture of experts, which takes the place of a layer's MLP."""

    def __init__(self, architecture: Architecture, kind: Experts, dtype: DTypeLike) -> None:
        self.kind = kind
        self.router = Linear(architecture.width, [kind.count], "none", dtype)
        self.experts = Mlp(architecture, kind.width, dtype, kind.count)
        self.shared = Mlp(architecture, kind.shared_width, dtype) if kind.shared_width else None
        self.shared_gate = Linear(architecture.width, [1], "none", dtype) if kind.shared_width else None

    def __call__(self, hidden: Hidden, update: Hidden, norm: Norm, ops: Operations) -> Residual:
        inputs, hidden = ops.norm(hidden, update, norm)
        (logits,) = ops.linear(inputs.astype(jnp.float32), self.router)  # Rounded logits would tie far more often.
        routed = ops.experts(inputs, logits, self.kind, self.experts.up, self.experts.down)
        if self.shared is None:
            return hidden, routed
        (shared,) = ops.linear(ops.linear(inputs, self.shared.up)[0], self.shared.down)
        return hidden, routed + jax.nn.sigmoid(ops.linear(inputs, self.shared_gate)[0]) * shared


class Layer(nnx.Module):
    def __init__(self, architecture: Architecture, kind: LayerKind, dtype: DTypeLike) -> None:
        def norm() -> Norm:
            return Norm(architecture.width, architecture.norm)

        self.attention_norm = norm()
        self.attention = Attention(architecture, dtype)
        self.attention_output_norm = norm() if architecture.output_norms else None
        self.mlp_norm = norm()
        self.mlp: Mixture | Mlp
        if kind.experts:
            self.mlp = Mixture(architecture, kind.experts, dtype)
        else:
            self.mlp = Mlp(architecture, architecture.mlp_width, dtype)
        self.mlp_output_norm = norm() if architecture.output_norms else None

    def __call__(self, hidden: Hidden, update: Hidden | None, index: int, ops: Operations) -> Residual:
        hidden, update = self.attention(hidden, update, self.attention_norm, index, ops)
        update = _optional_norm(update, self.attention_output_norm, ops)
        hidden, update = self.mlp(hidden, update, self.mlp_norm, ops)
        return hidden, _optional_norm(update, self.mlp_output_norm, ops)


class Decoder(nnx.Module):
    """The whole model. A new one is unfilled: it holds only the shapes of its weights, until they are loaded."""

    def __init__(self, architecture: Architecture, dtype: DTypeLike) -> None:
        width = architecture.width
        self.architecture = architecture
        self.embedding = Linear(width, [architecture.vocabulary], "vocabulary", dtype)
        self.position_embedding = (
            Linear(width, [architecture.max_length], "none", dtype) if architecture.learned_positions else None
        )
        # NNX checks each attribute as it is set, so copying a layer is several times quicker than making one.
        templates = {kind: Layer(architecture, kind, dtype) for kind in set(architecture.layers)}
        self.layers = nnx.List([jax.tree.map(lambda leaf: leaf, templates[kind]) for kind in architecture.layers])
        self.final_norm = Norm(width, architecture.norm)
        self.head = None if architecture.tied_head else Linear(width, [architecture.vocabulary], "vocabulary", dtype)

    @property
    def unembedding(self) -> Linear:
        return self.embedding if self.head is None else self.head

    def hidden_states(
        self,
        tokens: Int[Array, "*tokens"],
        positions: Int[Array, "*tokens"],
        ops: Operations,
        after_layer: Callable[[int, Hidden], Hidden] | None = None,
    ) -> Hidden:
        """The unembedding's input, in float32. `after_layer` sees the residual stream, and may replace it."""
        hidden = ops.embed(tokens, self.embedding) * self.architecture.embedding_scale
        if self.position_embedding is not None:
            hidden += ops.embed(positions, self.position_embedding)
        update = None
        for index, layer in enumerate(self.layers):
            hidden, update = layer(hidden, update, index, ops)
            if after_layer:
                hidden = after_layer(index, hidden + update * self.architecture.norm.update_scale)
                update = None
        return ops.norm(hidden, update, self.final_norm)[0].astype(jnp.float32) * self.architecture.logit_scale

    def __call__(self, tokens: Int[Array, "*batch length"]) -> Float[Array, "*batch length vocabulary"]:
        """The logits at every position, with no cache."""
        ops = DenseOperations(self.architecture)
        hidden = self.hidden_states(tokens, jnp.arange(tokens.shape[-1]), ops)
        return ops.linear(hidden, self.unembedding)[0]
