"""The one stack of layers that every family runs on, encoders included."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.interface import Fusion
from jax_engine.model.architecture import Architecture, LayerKind
from jax_engine.model.dense import DenseOperations
from jax_engine.model.encoders.encoder import ImageEncoder
from jax_engine.model.feed_forward import Mixture, Mlp, NormedMixture
from jax_engine.model.layer_inputs import LayerEmbedding, LayerInputGate
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.model.operations import Hidden, Operations, optional_norm

# Takes a layer's index and the residual stream after that layer, and gives the stream that is to replace it.
AfterLayer = Callable[[int, Hidden], Hidden]


class LayerState(NamedTuple):
    """What passes from layer to layer. The residual stream is as in `Residual`, or whole with None for its update."""

    hidden: Hidden
    update: Hidden | None
    layer_inputs: Float[Array, "*tokens layers input_width"] | None


class ImageTokens(NamedTuple):
    """Which tokens are an image's, and what replaces their embeddings. The other rows of `features` are not used."""

    is_image: Bool[Array, "*tokens"]
    features: Hidden


def _summed(hidden: Hidden, update: Hidden | None, update_scale: float) -> Hidden:
    """The residual stream as one array, for a use that has no norm to do the addition."""
    return hidden if update is None else hidden + update * update_scale


def _feed_forward(architecture: Architecture, kind: LayerKind, dtype: DTypeLike) -> Mixture | Mlp | None:
    if kind.experts:
        mixture = NormedMixture if kind.experts.branch_norms else Mixture
        return mixture(architecture, kind.experts, dtype)
    return Mlp(architecture, kind.mlp_width, dtype) if kind.mlp_width else None


class Layer(nnx.Module):
    """A mixer and an MLP, each after its norm. The mixer's attribute has its kind's name, such as `attention`.

    The norms around the mixer are named for attention whatever its kind, since saved checkpoints hold those paths.
    """

    def __init__(self, architecture: Architecture, kind: LayerKind, dtype: DTypeLike) -> None:
        def norm_if(is_present: bool) -> Norm | None:
            return Norm(architecture.width, architecture.norm) if is_present else None

        self.mixer_name = kind.mixer.name if kind.mixer else ""
        if kind.mixer:
            setattr(self, self.mixer_name, kind.mixer.module(architecture.width, architecture.norm, dtype))
        self.attention_norm = norm_if(kind.mixer is not None)
        self.attention_output_norm = norm_if(kind.mixer is not None and architecture.output_norms)
        self.mlp = _feed_forward(architecture, kind, dtype)
        self.mlp_norm = norm_if(self.mlp is not None)
        self.mlp_output_norm = norm_if(self.mlp is not None and architecture.output_norms)
        inputs = architecture.layer_inputs
        self.input_gate = LayerInputGate(architecture, inputs, dtype) if inputs else None
        self.scale = Parameters([(1,)], typical=1) if architecture.layer_scales else None
        self.update_scale = architecture.norm.update_scale

    def __call__(
        self,
        hidden: Hidden,
        update: Hidden | None,
        layer_inputs: Float[Array, "*tokens layers input_width"] | None,
        index: int,
        ops: Operations,
    ) -> tuple[Hidden, Hidden | None]:
        """Takes and returns the residual stream as in `Residual`, or whole with None for its update."""
        if self.mixer_name:
            hidden, mixed = getattr(self, self.mixer_name)(hidden, update, self.attention_norm, index, ops)
            update = optional_norm(mixed, self.attention_output_norm, ops)
        if self.mlp is not None and self.mlp_norm is not None:
            hidden, update = self.mlp(hidden, update, self.mlp_norm, ops)
            update = optional_norm(update, self.mlp_output_norm, ops)
        if self.input_gate is not None and layer_inputs is not None:
            hidden = _summed(hidden, update, self.update_scale)
            update = self.input_gate(hidden, layer_inputs[..., index, :], ops)
        if self.scale is not None:
            scaled = _summed(hidden.astype(jnp.float32), update, self.update_scale) * self.scale.arrays()[0][0]
            return scaled.astype(hidden.dtype), None
        return hidden, update


class EncoderLayer(nnx.Module):
    """Attention and an MLP. Each is followed by its norm, whose output replaces the residual stream."""

    def __init__(self, architecture: Architecture, kind: LayerKind, dtype: DTypeLike) -> None:
        assert kind.mixer
        self.attention: Any = kind.mixer.module(architecture.width, architecture.norm, dtype)
        self.attention_norm = Norm(architecture.width, architecture.norm)
        self.mlp = Mlp(architecture, kind.mlp_width, dtype)
        self.mlp_norm = Norm(architecture.width, architecture.norm)

    def __call__(
        self, hidden: Hidden, update: None, layer_inputs: None, index: int, ops: Operations
    ) -> tuple[Hidden, None]:
        """Takes what a `Layer` does. The residual stream is always whole."""
        hidden, _ = ops.norm(hidden, self.attention(hidden, ops), self.attention_norm)
        (inner,) = ops.linear(hidden, self.mlp.up)
        hidden, _ = ops.norm(hidden, ops.linear(inner, self.mlp.down)[0], self.mlp_norm)
        return hidden, None


class Scorer(nnx.Module):
    """A cross-encoder's head, which turns a state into one logit."""

    def __init__(self, width: int, dtype: DTypeLike) -> None:
        tanh = Fusion("soft_cap", limit=1)
        self.dense = Linear(width, [width], "none", dtype, bias=True, fusion=tanh)
        self.output = Linear(width, [1], "none", dtype, bias=True)

    def __call__(self, hidden: Hidden, ops: Operations) -> Hidden:
        (inner,) = ops.linear(hidden, self.dense)
        return ops.linear(inner, self.output)[0]


def _positions_after_padding(
    tokens: Int[Array, "*tokens"], positions: Int[Array, "*tokens"], padding_token: int
) -> Int[Array, "*tokens"]:
    """The rows of the position embedding, for a model that has a `padding_token`, which a text may spell."""
    is_padding = tokens == padding_token
    before = jnp.cumsum(is_padding, axis=-1) - is_padding
    in_earlier_sequences = jax.lax.cummax(jnp.where(positions == 0, before, 0), axis=before.ndim - 1)
    # The count is at most the position, except in a padding row.
    counted = jnp.maximum(positions - (before - in_earlier_sequences), 0)
    return jnp.where(is_padding, padding_token, padding_token + 1 + counted)


class Decoder(nnx.Module):
    """The whole model. A new one is unfilled: it holds only the shapes of its weights, until they are loaded."""

    def __init__(self, architecture: Architecture, dtype: DTypeLike) -> None:
        width = architecture.width
        self.architecture = architecture
        cap = Fusion("soft_cap", limit=architecture.logit_cap) if architecture.logit_cap else None
        # Looking up an embedding ignores the fusion, so a tied one can have the head's.
        tied_cap = cap if architecture.tied_head else None
        self.embedding = Linear(width, [architecture.vocabulary], "vocabulary", dtype, fusion=tied_cap)
        self.position_embedding = (
            Linear(width, [architecture.position_count], "none", dtype) if architecture.learned_positions else None
        )
        types = architecture.token_types
        self.type_embedding = Linear(width, [types], "none", dtype) if types else None
        is_encoder = architecture.is_bidirectional
        self.embedding_norm = Norm(width, architecture.norm) if is_encoder else None
        inputs = architecture.layer_inputs
        self.layer_embedding = LayerEmbedding(architecture, inputs, dtype) if inputs else None
        # NNX checks each attribute as it is set, so copying a layer is several times quicker than making one.
        layer_class = EncoderLayer if is_encoder else Layer
        templates = {kind: layer_class(architecture, kind, dtype) for kind in set(architecture.layers)}
        self.layers = nnx.List([jax.tree.map(lambda leaf: leaf, templates[kind]) for kind in architecture.layers])
        self.final_norm = None if is_encoder else Norm(width, architecture.norm)
        self.scorer = Scorer(width, dtype) if architecture.scores_pairs else None
        self.head = (
            None
            if architecture.tied_head
            else Linear(width, [architecture.vocabulary], "vocabulary", dtype, fusion=cap)
        )
        self.image_encoder = ImageEncoder(architecture.images, width, dtype) if architecture.images else None

    def without_image_encoder(self) -> "Decoder":
        """What the step runs. It shares this model's weights."""
        if self.image_encoder is None:
            return self
        return jax.tree.map(
            lambda node: None if isinstance(node, ImageEncoder) else node,
            self,
            is_leaf=lambda node: isinstance(node, ImageEncoder),
        )

    @property
    def unembedding(self) -> Linear:
        return self.embedding if self.head is None else self.head

    def embed(
        self,
        tokens: Int[Array, "*tokens"],
        positions: Int[Array, "*tokens"],
        ops: Operations,
        token_types: Int[Array, "*tokens"] | None = None,
        images: ImageTokens | None = None,
    ) -> LayerState:
        """Without `token_types`, every token has type 0."""
        hidden = ops.embed(tokens, self.embedding) * self.architecture.embedding_scale
        if images is not None:
            hidden = jnp.where(images.is_image[..., None], images.features.astype(hidden.dtype), hidden)
            if self.architecture.images and (stand_in := self.architecture.images.padding_token) is not None:
                tokens = jnp.where(images.is_image, stand_in, tokens)
        if self.type_embedding is not None:
            types = jnp.zeros_like(tokens) if token_types is None else token_types
            # A model with one type gives it to both texts of a pair.
            hidden += ops.embed(jnp.minimum(types, self.architecture.token_types - 1), self.type_embedding)
        if self.position_embedding is not None:
            if (padding_token := self.architecture.padding_token) is not None:
                positions = _positions_after_padding(tokens, positions, padding_token)
            hidden += ops.embed(positions, self.position_embedding)
        hidden = optional_norm(hidden, self.embedding_norm, ops)
        layer_inputs = None if self.layer_embedding is None else self.layer_embedding(tokens, hidden, ops)
        return LayerState(hidden, None, layer_inputs)

    def run_layers(
        self, state: LayerState, layers: range, ops: Operations, after_layer: AfterLayer | None = None
    ) -> LayerState:
        hidden, update, layer_inputs = state
        for index in layers:
            hidden, update = self.layers[index](hidden, update, layer_inputs, index, ops)
            if after_layer:
                hidden = after_layer(index, _summed(hidden, update, self.architecture.norm.update_scale))
                update = None
        return LayerState(hidden, update, layer_inputs)

    def head_input(self, state: LayerState, ops: Operations) -> Hidden:
        """The unembedding's input, in float32. In a model that pools, it is the last hidden state, or its score."""
        if self.final_norm is None:
            return (state.hidden if self.scorer is None else self.scorer(state.hidden, ops)).astype(jnp.float32)
        normed, _ = ops.norm(state.hidden, state.update, self.final_norm)
        return normed.astype(jnp.float32) * self.architecture.logit_scale

    def hidden_states(
        self,
        tokens: Int[Array, "*tokens"],
        positions: Int[Array, "*tokens"],
        ops: Operations,
        after_layer: AfterLayer | None = None,
    ) -> Hidden:
        """The three steps above, through every layer."""
        state = self.run_layers(self.embed(tokens, positions, ops), range(len(self.layers)), ops, after_layer)
        return self.head_input(state, ops)

    def __call__(self, tokens: Int[Array, "*batch length"]) -> Float[Array, "*batch length vocabulary"]:
        """The logits at every position, with no cache."""
        ops = DenseOperations()
        hidden = self.hidden_states(tokens, jnp.arange(tokens.shape[-1]), ops)
        return ops.linear(hidden, self.unembedding)[0]
