"""The one decoder that every family runs on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jax_engine.kernels.interface import HeadNorms
from jax_engine.model.architecture import Architecture, Experts, LayerKind
from jax_engine.model.layers import Linear, Norm
from jax_engine.model.operations import DenseOperations, Hidden, Operations

# The residual stream, as the two terms of hidden + update. The next norm does that addition, which saves a pass.
Stream = tuple[Hidden, Hidden]


def _normed(hidden: Hidden, norm: Norm | None, ops: Operations) -> Hidden:
    return hidden if norm is None else ops.norm(hidden, None, norm)[0]


class Attention(nnx.Module):
    def __init__(self, spec: Architecture, dtype: DTypeLike) -> None:
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self.head_size = spec.head_size
        self.query_key_value = Linear(
            spec.width, [queries, keys, keys], "outputs", dtype, spec.qkv_bias, head_size=spec.head_size
        )
        self.query_norm = Norm(spec.head_size, spec.norm) if spec.qk_norm else None
        self.key_norm = Norm(spec.head_size, spec.norm) if spec.qk_norm else None
        self.output = Linear(queries, [spec.width], "inputs", dtype, spec.output_bias)

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, layer: int, ops: Operations) -> Stream:
        tokens = hidden.shape[:-1]
        projected, hidden = ops.norm_and_linear(hidden, update, norm, self.query_key_value)
        queries, keys, values = (part.reshape(*tokens, -1, self.head_size) for part in projected)
        attended = ops.attend(queries, keys, values, self._head_norms(), layer)
        return hidden, ops.linear(attended.reshape(*tokens, -1), self.output)[0]

    def _head_norms(self) -> HeadNorms | None:
        if self.query_norm is None or self.key_norm is None:
            return None
        return HeadNorms(self.query_norm.operands()[0], self.key_norm.operands()[0], self.query_norm.kind)


class Mlp(nnx.Module):
    def __init__(self, spec: Architecture, width: int, dtype: DTypeLike, experts: int = 0) -> None:
        widths = [width, width] if spec.mlp_fusion.gated else [width]
        self.up = Linear(spec.width, widths, "outputs", dtype, spec.mlp_bias, spec.mlp_fusion, experts)
        self.down = Linear(width, [spec.width], "inputs", dtype, spec.mlp_bias, None, experts)

    def __call__(self, hidden: Hidden, update: Hidden, norm: Norm, ops: Operations) -> Stream:
        (inner,), hidden = ops.norm_and_linear(hidden, update, norm, self.up)
        return hidden, ops.linear(inner, self.down)[0]


class Mixture(nnx.Module):
    def __init__(self, spec: Architecture, kind: Experts, dtype: DTypeLike) -> None:
        self.kind = kind
        self.router = Linear(spec.width, [kind.count], "none", dtype)
        self.experts = Mlp(spec, kind.width, dtype, kind.count)
        self.shared = Mlp(spec, kind.shared_width, dtype) if kind.shared_width else None
        self.shared_gate = Linear(spec.width, [1], "none", dtype) if kind.shared_width else None

    def __call__(self, hidden: Hidden, update: Hidden, norm: Norm, ops: Operations) -> Stream:
        inputs, hidden = ops.norm(hidden, update, norm)
        (logits,) = ops.linear(inputs.astype(jnp.float32), self.router)  # Rounded logits would tie far more often.
        routed = ops.experts(inputs, logits, self.kind, self.experts.up, self.experts.down)
        if self.shared is None:
            return hidden, routed
        (shared,) = ops.linear(ops.linear(inputs, self.shared.up)[0], self.shared.down)
        return hidden, routed + jax.nn.sigmoid(ops.linear(inputs, self.shared_gate)[0]) * shared


class Layer(nnx.Module):
    def __init__(self, spec: Architecture, kind: LayerKind, dtype: DTypeLike) -> None:
        self.attention_norm = Norm(spec.width, spec.norm)
        self.attention = Attention(spec, dtype)
        self.attention_output_norm = Norm(spec.width, spec.norm) if spec.output_norms else None
        self.mlp_norm = Norm(spec.width, spec.norm)
        self.mlp = Mixture(spec, kind.experts, dtype) if kind.experts else Mlp(spec, spec.mlp_width, dtype)
        self.mlp_output_norm = Norm(spec.width, spec.norm) if spec.output_norms else None

    def __call__(self, hidden: Hidden, update: Hidden | None, index: int, ops: Operations) -> Stream:
        hidden, update = self.attention(hidden, update, self.attention_norm, index, ops)
        hidden, update = self.mlp(hidden, _normed(update, self.attention_output_norm, ops), self.mlp_norm, ops)
        return hidden, _normed(update, self.mlp_output_norm, ops)


class Decoder(nnx.Module):
    def __init__(self, spec: Architecture, dtype: DTypeLike) -> None:
        self.architecture = spec
        self.embedding = Linear(spec.width, [spec.vocabulary], "vocabulary", dtype)
        self.position_embedding = (
            Linear(spec.width, [spec.max_length], "none", dtype) if spec.learned_positions else None
        )
        # NNX checks each attribute as it is set, so copying a layer is several times quicker than making one.
        made = {kind: Layer(spec, kind, dtype) for kind in set(spec.layers)}
        self.layers = nnx.List([jax.tree.map(lambda leaf: leaf, made[kind]) for kind in spec.layers])
        self.final_norm = Norm(spec.width, spec.norm)
        self.head = None if spec.tied_head else Linear(spec.width, [spec.vocabulary], "vocabulary", dtype)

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
        hidden, update = ops.embed(tokens, self.embedding) * self.architecture.embedding_scale, None
        if self.position_embedding is not None:
            hidden += ops.embed(positions, self.position_embedding)
        for index, layer in enumerate(self.layers):
            hidden, update = layer(hidden, update, index, ops)
            if after_layer:
                hidden, update = after_layer(index, hidden + update * self.architecture.norm.update_scale), None
        return ops.norm(hidden, update, self.final_norm)[0].astype(jnp.float32) * self.architecture.logit_scale

    def __call__(self, tokens: Int[Array, "*batch length"]) -> Float[Array, "*batch length vocabulary"]:
        """The logits at every position, with no cache."""
        ops = DenseOperations(self.architecture)
        return ops.linear(self.hidden_states(tokens, jnp.arange(tokens.shape[-1]), ops), self.unembedding)[0]
