"""The one decoder that every family runs on."""

from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jax_engine.kernels.interface import Fusion
from jax_engine.model.architecture import Architecture
from jax_engine.model.layers import Linear, Norm
from jax_engine.model.operations import DenseOperations, Hidden, Operations


class Layer(nnx.Module):
    def __init__(self, spec: Architecture, dtype: DTypeLike) -> None:
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        gating = Fusion(spec.activation, gated=True)
        self.head_size = spec.head_size
        self.attention_norm = Norm(spec.width, spec.norm_epsilon)
        self.query_key_value = Linear(spec.width, [queries, keys, keys], "outputs", dtype, spec.attention_bias)
        self.attention_output = Linear(queries, [spec.width], "inputs", dtype, spec.attention_bias)
        self.mlp_norm = Norm(spec.width, spec.norm_epsilon)
        self.gate_up = Linear(spec.width, [spec.mlp_width] * 2, "outputs", dtype, spec.mlp_bias, gating)
        self.down = Linear(spec.mlp_width, [spec.width], "inputs", dtype, spec.mlp_bias)

    def __call__(self, hidden: Hidden, update: Hidden | None, index: int, ops: Operations) -> tuple[Hidden, Hidden]:
        """The residual stream is hidden + update. The next norm does that addition, which saves a pass."""
        tokens = hidden.shape[:-1]
        normed, hidden = ops.norm(hidden, update, self.attention_norm)
        projected = ops.linear(normed, self.query_key_value)
        queries, keys, values = (part.reshape(*tokens, -1, self.head_size) for part in projected)
        attended = ops.attend(queries, keys, values, index)
        (update,) = ops.linear(attended.reshape(*tokens, -1), self.attention_output)
        normed, hidden = ops.norm(hidden, update, self.mlp_norm)
        (inner,) = ops.linear(normed, self.gate_up)
        (update,) = ops.linear(inner, self.down)
        return hidden, update


class Decoder(nnx.Module):
    def __init__(self, spec: Architecture, dtype: DTypeLike) -> None:
        self.architecture = spec
        self.embedding = Linear(spec.width, [spec.vocabulary], "vocabulary", dtype)
        self.layers = nnx.List([Layer(spec, dtype) for _ in range(spec.layers)])
        self.final_norm = Norm(spec.width, spec.norm_epsilon)
        self.head = None if spec.tied_head else Linear(spec.width, [spec.vocabulary], "vocabulary", dtype)

    @property
    def unembedding(self) -> Linear:
        return self.embedding if self.head is None else self.head

    def hidden_states(self, tokens: Int[Array, "*tokens"], ops: Operations) -> Hidden:
        hidden, update = ops.embed(tokens, self.embedding), None
        for index, layer in enumerate(self.layers):
            hidden, update = layer(hidden, update, index, ops)
        return ops.norm(hidden, update, self.final_norm)[0]

    def __call__(self, tokens: Int[Array, "*batch length"]) -> Float[Array, "*batch length vocabulary"]:
        """The logits at every position, with no cache."""
        ops = DenseOperations(self.architecture)
        return ops.linear(self.hidden_states(tokens, ops), self.unembedding)[0]
