"""The one vision transformer that every family's images run on.

Each method treats a block of patches alone. The runner attends between `VisionLayer.project` and `finish`, which is
the only place where blocks meet. No matrix is divided between devices or quantised as it loads.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jax_engine.core.images import CropFormat
from jax_engine.kernels.interface import Fusion
from jax_engine.kernels.xla.layers import fuse, rotate
from jax_engine.model.encoders.description import GridRope, ImageEncoding
from jax_engine.model.encoders.patches import PatchBlock
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.model.operations import Heads, Hidden, Operations, Residual, optional_norm

_TYPICAL_BOUND = 16


class ClippedLinear(nnx.Module):
    """Matrices that read the same input, each with bounds of its own on that input and on its product."""

    def __init__(self, inputs: int, outputs: Sequence[int], dtype: DTypeLike, fusion: Fusion) -> None:
        self.linears = nnx.List([Linear(inputs, [width], "none", dtype) for width in outputs])
        # Each matrix has its input's bound and then its product's.
        self.lower = Parameters([(1,)] * 2 * len(outputs), typical=-_TYPICAL_BOUND)
        self.upper = Parameters([(1,)] * 2 * len(outputs), typical=_TYPICAL_BOUND)
        self.fusion = fusion

    def __call__(self, inputs: Hidden, ops: Operations) -> tuple[Hidden, ...]:
        lower = self.lower.arrays()
        upper = self.upper.arrays()
        products = []
        for index, linear in enumerate(self.linears):
            (product,) = ops.linear(jnp.clip(inputs, lower[2 * index], upper[2 * index]).astype(inputs.dtype), linear)
            products.append(jnp.clip(product, lower[2 * index + 1], upper[2 * index + 1]))
        return tuple(output.astype(inputs.dtype) for output in fuse(products, self.fusion))


def _linear(inputs: Hidden, module: Any, ops: Operations) -> tuple[Hidden, ...]:
    return module(inputs, ops) if isinstance(module, ClippedLinear) else ops.linear(inputs, module)


def _norm_and_linear(stream: Residual, norm: Norm, module: Any, ops: Operations) -> tuple[tuple[Hidden, ...], Hidden]:
    if not isinstance(module, ClippedLinear):
        return ops.norm_and_linear(*stream, norm, module)
    normed, hidden = ops.norm(*stream, norm)
    return module(normed, ops), hidden


def _rotated(heads: Heads, rotation: Float[Array, "patches 2 half"], rope: GridRope) -> Heads:
    parts = 2 if rope.by_axis else 1
    turned = map(rotate, jnp.split(heads, parts, axis=-1), jnp.split(rotation, parts, axis=-1))
    return jnp.concatenate(list(turned), axis=-1).astype(heads.dtype)


class VisionLayer(nnx.Module):
    """Attention and an MLP, each after its norm."""

    def __init__(self, encoding: ImageEncoding, dtype: DTypeLike) -> None:
        def linear(inputs: int, outputs: Sequence[int], fusion: Fusion | None = None) -> Linear | ClippedLinear:
            if encoding.clips:
                return ClippedLinear(inputs, outputs, dtype, fusion or Fusion())
            return Linear(inputs, outputs, "none", dtype, bias=encoding.bias, fusion=fusion)

        def norm_if(is_present: bool, width: int = encoding.width) -> Norm | None:
            return Norm(width, encoding.norm) if is_present else None

        inner = encoding.heads * encoding.head_size
        fusion = encoding.mlp_fusion
        self.encoding = encoding
        self.attention_norm = Norm(encoding.width, encoding.norm)
        self.query_key_value = linear(encoding.width, [inner] * 3)
        self.query_norm = norm_if(encoding.head_norms, encoding.head_size)
        self.key_norm = norm_if(encoding.head_norms, encoding.head_size)
        self.output = linear(inner, [encoding.width])
        self.attention_output_norm = norm_if(encoding.output_norms)
        self.mlp_norm = Norm(encoding.width, encoding.norm)
        self.up = linear(encoding.width, [encoding.mlp_width] * (2 if fusion.gated else 1), fusion)
        self.down = linear(encoding.mlp_width, [encoding.width])
        self.mlp_output_norm = norm_if(encoding.output_norms)

    def project(
        self, stream: Residual, rotation: Float[Array, "patches 2 half"] | None, ops: Operations
    ) -> tuple[Hidden, Heads, Heads, Heads]:
        """The whole residual stream, and the queries, keys and values."""
        encoding = self.encoding
        products, hidden = _norm_and_linear(stream, self.attention_norm, self.query_key_value, ops)
        queries, keys, values = (product.reshape(len(hidden), encoding.heads, -1) for product in products)
        queries = optional_norm(queries, self.query_norm, ops)
        keys = optional_norm(keys, self.key_norm, ops)
        if encoding.head_norms:
            values = ops.weightless_norm(values, encoding.norm.epsilon)
        if encoding.rope and rotation is not None:
            queries = _rotated(queries, rotation, encoding.rope)
            keys = _rotated(keys, rotation, encoding.rope)
        return hidden, queries, keys, values

    def finish(self, hidden: Hidden, attended: Heads, ops: Operations) -> Residual:
        """The rest of the layer, after attention."""
        (update,) = _linear(attended.reshape(len(hidden), -1).astype(hidden.dtype), self.output, ops)
        update = optional_norm(update, self.attention_output_norm, ops)
        (inner,), hidden = _norm_and_linear((hidden, update), self.mlp_norm, self.up, ops)
        return hidden, optional_norm(_linear(inner, self.down, ops)[0], self.mlp_output_norm, ops)


class TokenProjector(nnx.Module):
    """Turns the patches of each token into the decoder's embedding of it."""

    def __init__(self, encoding: ImageEncoding, decoder_width: int, dtype: DTypeLike) -> None:
        kind = encoding.projector
        width = encoding.width if kind.averages else encoding.width * encoding.token_patches
        self.kind = kind
        self.token_patches = encoding.token_patches
        self.final_norm = Norm(encoding.width, encoding.norm) if kind.final_norm else None
        self.standardization = Parameters([(width,)] * 2, typical=1) if kind.standardizes else None
        self.norm = Norm(width, kind.norm) if kind.norm and kind.has_gains else None
        self.up = Linear(width, [width], "none", dtype, bias=True, fusion=Fusion("gelu")) if kind.is_mlp else None
        self.output = Linear(width, [decoder_width], "none", dtype, bias=kind.is_mlp)

    def __call__(self, stream: Residual, patch_ops: Operations, ops: Operations) -> Float[Array, "tokens features"]:
        """The rows of `patch_ops` are patches, and those of `ops` are tokens."""
        kind = self.kind
        hidden, update = stream
        dtype = hidden.dtype
        hidden = hidden + update if self.final_norm is None else patch_ops.norm(hidden, update, self.final_norm)[0]
        patches = hidden.reshape(-1, self.token_patches, hidden.shape[-1]).astype(jnp.float32)
        tokens = (patches.mean(1) if kind.averages else patches.reshape(len(patches), -1)) * kind.scale
        if self.standardization is not None:
            mean, scale = self.standardization.arrays()
            tokens = (tokens - mean) * scale
        tokens = optional_norm(tokens.astype(dtype), self.norm, ops)
        if kind.norm and not kind.has_gains:
            tokens = ops.weightless_norm(tokens, kind.norm.epsilon)
        if self.up is not None:
            (tokens,) = ops.linear(tokens, self.up)
        return ops.linear(tokens, self.output)[0].astype(jnp.float32)


class PatchEmbedder(nnx.Module):
    """Turns pixels into the residual stream, whose two terms are the embeddings of each patch and of its position."""

    def __init__(self, encoding: ImageEncoding, dtype: DTypeLike) -> None:
        kind = encoding.patches
        side = encoding.positions.side
        self.kind = kind
        self.input_norm = Norm(kind.inputs, encoding.norm) if kind.has_norms else None
        self.projection = Linear(kind.inputs, [encoding.width], "none", dtype, bias=encoding.bias)
        self.output_norm = Norm(encoding.width, encoding.norm) if kind.has_norms else None
        self.positions = Parameters([(2 * side if encoding.positions.kind == "axes" else side**2, encoding.width)])

    def __call__(self, block: PatchBlock, crop_format: CropFormat, dtype: DTypeLike, ops: Operations) -> Residual:
        """`dtype` is that of the hidden states."""
        kind = self.kind
        inputs = block.pixels * jnp.array(crop_format.scales, jnp.float32) + jnp.array(crop_format.offsets, jnp.float32)
        if kind.centred:
            inputs = 2 * (inputs - 0.5)
        if not kind.channels_last:
            inputs = inputs.transpose(0, 3, 1, 2)[:, :, None].repeat(kind.frames, axis=2)
        inputs = optional_norm(inputs.reshape(len(inputs), -1).astype(dtype), self.input_norm, ops)
        hidden = optional_norm(ops.linear(inputs, self.projection)[0], self.output_norm, ops)
        (table,) = self.positions.arrays()
        taps = zip(block.table_rows.T, block.table_weights.T, strict=True)
        first, *others = (table[rows] * weights[:, None] for rows, weights in taps)
        return hidden, sum(others, first).astype(dtype)


class ImageEncoder(nnx.Module):
    """The tower and its projector. A new one is unfilled, as a new `Decoder` is."""

    def __init__(self, encoding: ImageEncoding, decoder_width: int, dtype: DTypeLike) -> None:
        self.embedder = PatchEmbedder(encoding, dtype)
        template = VisionLayer(encoding, dtype) if encoding.depth else None
        self.layers = nnx.List([jax.tree.map(lambda leaf: leaf, template) for _ in range(encoding.depth)])
        self.projector = TokenProjector(encoding, decoder_width, dtype)
