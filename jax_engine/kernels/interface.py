"""One signature for each operation. A back end is one folder that implements `Backend`.

An operation computes in float32, and gives activations in the type of those that it took: the back end's
`activation_dtype`, or float32. Rows at or after `live` are padding: an operation may skip them and leave anything in
their place.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, UInt8, UInt32

from jax_engine.kernels.quantized import Quantized

Activation = Literal["none", "silu", "gelu_tanh"]


@dataclass(frozen=True)
class Fusion:
    """What follows a group of matrices. If gated, the group is (gate, up) and gives activation(gate) * up."""

    activation: Activation = "none"
    gated: bool = False


@dataclass(frozen=True)
class Normalization:
    """An RMS norm, or a layer norm if centred, of inputs + update_scale * update, times weight + weight_offset."""

    epsilon: float
    centred: bool = False
    weight_offset: float = 0
    update_scale: float = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HeadNorms:
    """The weights of a norm of each query head and of each key head. It comes before RoPE, and has no bias."""

    query: Float[Array, " head_size"]
    key: Float[Array, " head_size"]
    kind: Normalization = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrices:
    """The canonical form of matrices that read the same input. There is one bias for each, or none at all.

    Matrices that are packed together have one type, or one form of quantisation and one order.
    """

    weights: tuple[Float[Array, "_outputs inputs"] | Quantized, ...]
    biases: tuple[Float[Array, " _outputs"], ...]
    fusion: Fusion = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """`Matrices` as one back end keeps them. Only that back end knows the arrays' layout. Experts add a first axis."""

    weights: Array | Quantized
    bias: Array | None
    inputs: int = field(metadata={"static": True})
    outputs: tuple[int, ...] = field(metadata={"static": True})
    fusion: Fusion = field(metadata={"static": True})


class Dispatch(NamedTuple):
    """Rows sorted by expert: the first counts[0] of `rows` are expert 0's, and so on. The rest have no expert."""

    rows: Int[Array, " rows"]
    counts: Int[Array, " experts"]


class Routing(NamedTuple):
    """What `Backend.route` gives, and then what `Backend.sort_by_expert` makes of it."""

    choices: Int[Array, "tokens top"]
    weights: Float[Array, "tokens top"]
    dispatch: Dispatch
    served: Bool[Array, "tokens top"]


class Batch(NamedTuple):
    """A flat run of tokens, cut into sequences whose positions are consecutive. Padding sequences are empty."""

    positions: Int[Array, " tokens"]
    starts: Int[Array, " sequences+1"]
    page_table: Int[Array, "sequences pages"]


class SamplingOptions(NamedTuple):
    """Each row's options. `position` is that of the token to choose; a given token is scored instead of chosen."""

    temperature: Float[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    repetition_penalty: Float[Array, " rows"]
    presence_penalty: Float[Array, " rows"]
    frequency_penalty: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    seed_low: UInt32[Array, " rows"]
    seed_high: UInt32[Array, " rows"]
    choice: UInt32[Array, " rows"]
    prompt_length: Int[Array, " rows"]
    bias_count: Int[Array, " rows"]
    wants_logprobs: Int[Array, " rows"]
    position: Int[Array, " rows"]
    history_length: Int[Array, " rows"]
    is_given: Int[Array, " rows"]
    given_token: Int[Array, " rows"]


class LogitEdits(NamedTuple):
    """What changes a row's logits. Token t is allowed if bit t % 32 of word t // 32 is set.

    A row's tokens so far are the first `history_length` of history[history_pages[row]]. Later slots may hold any bits.
    """

    allowed: UInt32[Array, "rows words"]
    bias_ids: Int[Array, "rows biases"]
    bias_values: Float[Array, "rows biases"]
    history: Int[Array, "pool_pages page_size"]
    history_pages: Int[Array, "rows pages"]


class Samples(NamedTuple):
    """`tokens` is always in range. The fields after `valid` mean something only in a valid row that wants them."""

    tokens: Int[Array, " rows"]
    valid: Bool[Array, " rows"]
    logprobs: Float[Array, " rows"]
    ranks: Int[Array, " rows"]
    top_ids: Int[Array, "rows top"]
    top_logprobs: Float[Array, "rows top"]


class Backend(ABC):
    """Kernels see one device's share of each array. They report through flags and never raise."""

    name: str
    padding_is_free: bool

    @abstractmethod
    def describe(self) -> str:
        """Words for the start-up log."""

    def activation_dtype(self, model_dtype: DTypeLike) -> jnp.dtype:
        """The type of the hidden states between operations."""
        return jnp.dtype(jnp.float32)

    @abstractmethod
    def quantize(
        self,
        weights: Float[Array, "rows columns"],
        reaches: Float[Array, " 16"],
        bits: int,
    ) -> tuple[UInt8[Array, "rows bytes"], Float[Array, "rows groups"]]:
        """Symmetric codes and scales, as in `Quantized`, for groups of GROUP_MULTIPLE.

        Each reach is a code for the group's largest weight to land on. The one with the least squared error gives
        the scale, which is rounded to bfloat16. It is NaN if a weight is not finite.
        """

    @abstractmethod
    def pack(self, matrices: Matrices) -> Packed: ...

    @abstractmethod
    def unpack(self, packed: Packed) -> Matrices: ...

    @abstractmethod
    def embed(self, tokens: Int[Array, " tokens"], table: Packed) -> Float[Array, "tokens inputs"]:
        """Rows of a single packed matrix, in float32, so that a tied embedding is stored once."""

    @abstractmethod
    def linear(
        self, inputs: Float[Array, "rows inputs"], packed: Packed, live: Int[Array, ""]
    ) -> tuple[Float[Array, "rows _"], ...]: ...

    @abstractmethod
    def grouped_linear(
        self, inputs: Float[Array, "sources inputs"], experts: Packed, dispatch: Dispatch
    ) -> Float[Array, "rows outputs"]:
        """Each row by its own expert. The rows are a multiple of the sources, and consecutive ones share a source."""

    @abstractmethod
    def route(
        self, logits: Float[Array, "tokens experts"], top: int, renormalized: bool, live: Int[Array, ""]
    ) -> tuple[Int[Array, "tokens top"], Float[Array, "tokens top"]]:
        """Each token's experts and their softmax weights, which are NaN if any of its logits is not finite."""

    @abstractmethod
    def sort_by_expert(
        self, choices: Int[Array, "tokens top"], experts: int, live: Int[Array, ""]
    ) -> tuple[Dispatch, Bool[Array, "tokens top"]]:
        """A choice is a row, in row-major order. Also returns which are served: a live token's, of a real expert."""

    def route_and_sort(
        self,
        logits: Float[Array, "tokens experts"],
        top: int,
        renormalized: bool,
        first: Int[Array, ""] | int,
        held: int,
        live: Int[Array, ""],
    ) -> Routing:
        """Both steps, which a back end may fuse. This device has `held` experts, from expert `first` on."""
        choices, weights = self.route(logits, top, renormalized, live)
        return Routing(choices, weights, *self.sort_by_expert(choices - first, held, live))

    @abstractmethod
    def combine(
        self,
        outputs: Float[Array, "tokens top width"],
        weights: Float[Array, "tokens top"],
        served: Bool[Array, "tokens top"],
        live: Int[Array, ""],
    ) -> Float[Array, "tokens width"]:
        """The weighted sums. A token with a choice that was not served becomes NaN, which the step flags."""

    @abstractmethod
    def norm(
        self,
        inputs: Float[Array, "rows *heads width"],
        update: Float[Array, "rows *heads width"] | None,
        weight: Float[Array, " width"],
        bias: Float[Array, " width"] | None,
        kind: Normalization,
        live: Int[Array, ""],
    ) -> tuple[Float[Array, "rows *heads width"], Float[Array, "rows *heads width"]]:
        """The norm of the updated inputs, and the updated inputs."""

    def norm_and_linear(
        self,
        inputs: Float[Array, "rows width"],
        update: Float[Array, "rows width"] | None,
        weight: Float[Array, " width"],
        bias: Float[Array, " width"] | None,
        kind: Normalization,
        packed: Packed,
        live: Int[Array, ""],
    ) -> tuple[tuple[Float[Array, "rows _"], ...], Float[Array, "rows width"]]:
        """Both steps, which a back end may fuse. Gives the products and the updated inputs."""
        normed, total = self.norm(inputs, update, weight, bias, kind, live)
        return self.linear(normed, packed, live), total

    @abstractmethod
    def pool_shape(
        self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        """One layer's state on one device. The page is its first axis."""

    def new_pool(self, shape: jax.ShapeDtypeStruct) -> Array:
        """It may hold any bits, since attention never uses a slot that it has not written."""
        return jax.lax.empty(shape.shape, shape.dtype)

    @abstractmethod
    def attend(
        self,
        queries: Float[Array, "tokens heads head_size"],
        keys: Float[Array, "tokens kv_heads head_size"],
        values: Float[Array, "tokens kv_heads head_size"],
        rotation: Float[Array, "tokens 2 half"],
        pool: Array,
        batch: Batch,
        scale: float,
        window: int,
    ) -> tuple[Float[Array, "tokens heads head_size"], Array]:
        """Applies RoPE, writes the keys and values, and attends to the last `window` positions. Also gives the pool."""

    def norm_and_attend(
        self,
        norms: HeadNorms | None,
        queries: Float[Array, "tokens heads head_size"],
        keys: Float[Array, "tokens kv_heads head_size"],
        values: Float[Array, "tokens kv_heads head_size"],
        rotation: Float[Array, "tokens 2 half"],
        pool: Array,
        batch: Batch,
        scale: float,
        window: int,
    ) -> tuple[Float[Array, "tokens heads head_size"], Array]:
        """Both steps, which a back end may fuse."""
        if norms is not None:
            live = batch.starts[-1]
            queries, _ = self.norm(queries, None, norms.query, None, norms.kind, live)
            keys, _ = self.norm(keys, None, norms.key, None, norms.kind, live)
        return self.attend(queries, keys, values, rotation, pool, batch, scale=scale, window=window)

    @abstractmethod
    def sample(
        self,
        logits: Float[Array, "rows vocabulary"],
        options: SamplingOptions,
        edits: LogitEdits,
        live: Int[Array, ""],
        top_count: int,
        processed_logprobs: bool,
    ) -> Samples: ...
