"""A model as data: everything that the one decoder needs to know. A family reads it from config.json."""

from dataclasses import dataclass

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.encoders.description import ImageEncoding
from jax_engine.model.mixers.interface import MixerKind
from jax_engine.model.rope import Rope


@dataclass(frozen=True)
class Experts:
    """The sizes and the routing of one layer's mixture of experts."""

    count: int
    per_token: int
    width: int
    renormalized: bool  # The chosen experts' weights sum to 1, rather than those of all the experts.
    shared_width: int = 0  # If not 0, every token also takes a shared expert of this width.
    shared_gate: bool = False  # The sigmoid of a projection multiplies the shared expert's output.
    router_bias: bool = False  # on the router's logits
    sigmoid_groups: tuple[int, int] | None = None  # a `SigmoidRouter`'s groups and top_groups; None for a softmax
    scale: float = 1  # multiplies the chosen experts' weights
    expert_scales: bool = False  # Each expert has a learnt scale that does so too.
    latent_width: int = 0  # If not 0, the routed experts take and give this width, between two projections.
    # The router, the experts and the shared expert each norm their own input, and the last two their own output.
    branch_norms: bool = False


@dataclass(frozen=True)
class LayerInputs:
    """The sizes of a second embedding, which gives each layer a small input of its own for every token."""

    width: int  # of one layer's input
    vocabulary: int  # It is at least the model's.


@dataclass(frozen=True)
class LayerKind:
    """One layer: a mixer and then an MLP or a mixture of experts, or just one of the two."""

    mixer: MixerKind | None
    mlp_width: int = 0  # 0 if the layer has no plain MLP
    experts: Experts | None = None

    def is_divisible_by(self, devices: int, expert_parallel: bool) -> bool:
        counts = [self.mlp_width]
        if self.experts:
            counts += [self.experts.count if expert_parallel else self.experts.width, self.experts.shared_width]
        return not any(count % devices for count in counts) and (not self.mixer or self.mixer.is_divisible_by(devices))


@dataclass(frozen=True)
class Architecture:
    """The sizes and options of one model, with its family's spellings and defaults resolved."""

    vocabulary: int
    width: int  # of the hidden states
    layers: tuple[LayerKind, ...]
    mlp_fusion: Fusion  # the activation of the MLPs and the experts, and whether they are gated
    max_length: int
    norm: Normalization
    tied_head: bool
    draft_layers: int = 0  # A checkpoint may number this many more layers after the last, which are never read.
    mlp_bias: bool = False  # in the MLPs and the experts
    output_norms: bool = False  # on what the mixer and the MLP add to the residual stream
    layer_inputs: LayerInputs | None = None
    layer_scales: bool = False  # Each layer ends by multiplying the whole residual stream by a learnt number.
    learned_positions: bool = False
    # If it is set, learned positions start after this id. The token itself has the id for its position, and takes none.
    padding_token: int | None = None
    token_types: int = 0  # the size of an embedding that tells the texts of a pair apart
    is_bidirectional: bool = False  # The model is an encoder: its layers are `EncoderLayer`s, and it always pools.
    scores_pairs: bool = False  # The encoder is a cross-encoder: a head turns the first token's state into a score.
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_cap: float = 0  # If not 0, a logit becomes cap * tanh(logit / cap).
    # `read_architecture` sets these five, so that one family's description can build on another's.
    images: ImageEncoding | None = None  # None if the model runs without an image encoder
    pools: bool = False  # The result is the last hidden state, so there is no head, and `tied_head` is set.
    family: str = ""  # the model_type in config.json
    class_name: str = ""  # the model's class in transformers
    text_family: str = ""  # the model_type of the decoder, which differs from `family` in a multimodal checkpoint

    @property
    def mixers(self) -> tuple[MixerKind, ...]:
        """The mixers of the layers that have one."""
        return tuple(layer.mixer for layer in self.layers if layer.mixer)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct RoPEs that turn any features."""
        return tuple(dict.fromkeys(rope for mixer in self.mixers for rope in mixer.ropes if rope.size))

    @property
    def caching_depth(self) -> int:
        """The number of layers up to the last that writes the cache. The rest matter only where logits are needed."""
        writers = (depth for depth, layer in enumerate(self.layers, 1) if layer.mixer and layer.mixer.writes_cache)
        return max(writers, default=len(self.layers))

    @property
    def position_count(self) -> int:
        """The size of the embedding of learned positions."""
        return self.max_length if self.padding_token is None else self.padding_token + 1 + self.max_length

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        return any(mixer.cache_group == "recurrent" for mixer in self.mixers)

    @property
    def window(self) -> int:
        """The largest window of any layer, or 0 if none has one."""
        return max((mixer.window_tokens for mixer in self.mixers), default=0)
