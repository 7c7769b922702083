"""The one decoder that every family runs on."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jax_engine.kernels.interface import Fusion
from jax_engine.model.architecture import Architecture, LayerKind
from jax_engine.model.dense import DenseOperations
from jax_engine.model.feed_forward import Mixture, Mlp, NormedMixture
from jax_engine.model.layer_inputs import LayerEmbedding, LayerInputGate
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.model.operations import Hidden, Operations

# Takes a layer's index and the residual stream after that layer, and gives the stream that is to replace it.
AfterLayer = Callable[[int, Hidden], Hidden]


class LayerState(NamedTuple):
    """What passes from layer to layer. The residual stream is as in `Residual`, or whole with None for its update."""

    hidden: Hidden
    update: Hidden | None
    layer_inputs: Float[Array, "*tokens layers input_width"] | None


def _optional_norm(hidden: Hidden, norm: Norm | None, ops: Operations) -> Hidden:
    return hidden if norm is None else ops.norm(hidden, None, norm)[0]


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
            update = _optional_norm(mixed, self.attention_output_norm, ops)
        if self.mlp is not None and self.mlp_norm is not None:
            hidden, update = self.mlp(hidden, update, self.mlp_norm, ops)
            update = _optional_norm(update, self.mlp_output_norm, ops)
        if self.input_gate is not None and layer_inputs is not None:
            hidden = _summed(hidden, update, self.update_scale)
            update = self.input_gate(hidden, layer_inputs[..., index, :], ops)
        if self.scale is not None:
            scaled = _summed(hidden.astype(jnp.float32), update, self.update_scale) * self.scale.arrays()[0][0]
            return scaled.astype(hidden.dtype), None
        return hidden, update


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
            Linear(width, [architecture.max_length], "none", dtype) if architecture.learned_positions else None
        )
        inputs = architecture.layer_inputs
        self.layer_embedding = LayerEmbedding(architecture, inputs, dtype) if inputs else None
        # NNX checks each attribute as it is set, so copying a layer is several times quicker than making one.
        templates = {kind: Layer(architecture, kind, dtype) for kind in set(architecture.layers)}
        self.layers = nnx.List([jax.tree.map(lambda leaf: leaf, templates[kind]) for kind in architecture.layers])
        self.final_norm = Norm(width, architecture.norm)
        self.head = (
            None
            if architecture.tied_head
            else Linear(width, [architecture.vocabulary], "vocabulary", dtype, fusion=cap)
        )

    @property
    def unembedding(self) -> Linear:
        return self.embedding if self.head is None else self.head

    def embed(self, tokens: Int[Array, "*tokens"], positions: Int[Array, "*tokens"], ops: Operations) -> LayerState:
        hidden = ops.embed(tokens, self.embedding) * self.architecture.embedding_scale
        if self.position_embedding is not None:
            hidden += ops.embed(positions, self.position_embedding)
        layer_inputs = None if self.layer_embedding is None else self.layer_embedding(tokens, hidden, ops)
        return LayerState(hidden, None, layer_inputs)

    def run_layers(
        self, state: LayerState, layers: range, ops: Operations, after_layer: AfterLayer | None = None
    ) -> LayerState:
        hidden, update, layer_inputs = state
        for index in layers:
            layer = self.layers[index]
            hidden, update = layer(hidden, update, layer_inputs, index, ops)
            if after_layer:
                hidden = after_layer(index, _summed(hidden, update, layer.update_scale))
                update = None
        return LayerState(hidden, update, layer_inputs)

    def head_input(self, state: LayerState, ops: Operations) -> Hidden:
        """The unembedding's input, in float32."""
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
