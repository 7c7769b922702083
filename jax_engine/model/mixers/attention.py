"""Causal self-attention with grouped queries."""

from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.interface import HeadNorms
from jax_engine.model.architecture import Architecture
from jax_engine.model.layers import Linear, Norm
from jax_engine.model.operations import Hidden, Operations, Residual


class Attention(nnx.Module):
    """Holds the projections and the heads' norms. RoPE, the window and the KV cache are left to `ops.attend`."""

    def __init__(self, architecture: Architecture, dtype: DTypeLike) -> None:
        head_size = architecture.head_size
        query_width = architecture.heads * head_size
        kv_width = architecture.kv_heads * head_size
        self.head_size = head_size
        self.query_key_value = Linear(
            architecture.width,
            [query_width, kv_width, kv_width],
            "outputs",
            dtype,
            bias=architecture.qkv_bias,
            head_size=head_size,
        )
        self.query_norm = Norm(head_size, architecture.norm) if architecture.qk_norm else None
        self.key_norm = Norm(head_size, architecture.norm) if architecture.qk_norm else None
        self.output = Linear(query_width, [architecture.width], "inputs", dtype, bias=architecture.output_bias)

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, layer: int, ops: Operations) -> Residual:
        token_axes = hidden.shape[:-1]
        projections, hidden = ops.norm_and_linear(hidden, update, norm, self.query_key_value)
        queries, keys, values = (projection.reshape(*token_axes, -1, self.head_size) for projection in projections)
        attended = ops.attend(queries, keys, values, self._head_norms(), layer)
        return hidden, ops.linear(attended.reshape(*token_axes, -1), self.output)[0]

    def _head_norms(self) -> HeadNorms | None:
        if self.query_norm is None or self.key_norm is None:
            return None
        return HeadNorms(self.query_norm.operands()[0], self.key_norm.operands()[0], self.query_norm.kind)
