"""The signature of each operation. A back end is a folder that implements `Backend`.

An operation computes in float32, and returns activations in the type of its inputs, which is either the back end's
`activation_dtype` or float32. `live` is the number of real rows. Later rows are padding: an operation may skip them and
leave any values in their place.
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
from jax_engine.kernels.quantized_pool import Pool, PoolShape

# cpu/native/calls.h lists the same activations in the same order.
Activation = Literal["none", "silu", "gelu_tanh", "relu_squared", "soft_cap", "clamped_swiglu", "gelu"]
ConvolutionActivation = Literal["none", "silu"]


@dataclass(frozen=True)
class Fusion:
    """The activation that is fused into a matmul. If `gated`, two matrices give activation(gate) * up.

    Two activations take a `limit`. "soft_cap" is limit * tanh(x / limit). "clamped_swiglu" is always gated: it clamps
    the gate to at most `limit` and up to within `limit` of zero, and gives (up + 1) * gate * sigmoid(1.702 * gate).
    """

    activation: Activation = "none"
    gated: bool = False
    limit: float = 0

    def __post_init__(self) -> None:
        if self.activation in ("soft_cap", "clamped_swiglu") and not self.limit > 0:
            raise ValueError(f"{self.activation} needs a positive limit, not {self.limit}")
        if self.activation == "clamped_swiglu" and not self.gated:
            raise ValueError("clamped_swiglu must be gated")


@dataclass(frozen=True)
class Normalization:
    """The settings of an RMS norm, or of a layer norm if `centred`.

    The result is norm(inputs + update_scale * update) * (weight + weight_offset), plus the bias if there is one.
    """

    epsilon: float
    centred: bool = False
    weight_offset: float = 0
    update_scale: float = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HeadNorms:
    """The weights of the QK norm, which is applied to each query head and key head before RoPE, with no bias."""

    query: Float[Array, " head_size"]
    key: Float[Array, " head_size"] | None  # None in a layer that has no keys of its own.
    kind: Normalization = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrices:
    """Matrices that read the same input, such as Q, K and V, in the canonical layout.

    Either each has a bias or none has. They share one dtype or, if quantised, one scheme and one column order.
    """

    weights: tuple[Float[Array, "_outputs inputs"] | Quantized, ...]
    biases: tuple[Float[Array, " _outputs"], ...]
    fusion: Fusion = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """`Matrices` in one back end's packed layout, which only that back end can read. Experts add a first axis."""

    weights: Array | Quantized
    bias: Array | None
    inputs: int = field(metadata={"static": True})
    outputs: tuple[int, ...] = field(metadata={"static": True})
    fusion: Fusion = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SigmoidRouter:
    """DeepSeek's router, which weighs an expert by the sigmoid of its logit.

    It chooses by the sigmoid plus `bias`. The experts form `groups` equal groups, and a token chooses only within the
    `top_groups` groups whose best two experts have the largest sum.
    """

    bias: Float[Array, " experts"]
    groups: int = field(metadata={"static": True})
    top_groups: int = field(metadata={"static": True})


class Dispatch(NamedTuple):
    """Row indices sorted by expert: the first counts[0] of `rows` go to expert 0, and so on.

    The indices after sum(counts) are rows that have no expert.
    """

    rows: Int[Array, " rows"]
    counts: Int[Array, " experts"]


class Addends(NamedTuple):
    """What adapters add to the products of a pack's matrices: each row's A x, times its own choice from a stack of Bs.

    A row whose choice is past the end of the stacks gets nothing, and may hold any bits in `narrow`.
    """

    narrow: Float[Array, "rows joined_ranks"]  # A x for each of a module's matrices, side by side
    first: int  # which of those is for the pack's first matrix
    stacks: tuple[Packed, ...]  # for each of the pack's matrices
    choices: Int[Array, " rows"]
    dispatch: Dispatch  # the rows, sorted by their choices


class Routing(NamedTuple):
    """The results of `Backend.route`, followed by those of `Backend.sort_by_expert`."""

    choices: Int[Array, "tokens top"]
    weights: Float[Array, "tokens top"]
    dispatch: Dispatch
    served: Bool[Array, "tokens top"]


class Batch(NamedTuple):
    """A step's attention metadata.

    Sequence i has the tokens from starts[i] up to starts[i + 1], whose positions are consecutive. A padding sequence
    has no tokens.

    A token sees the keys up to its own position or, with `horizons`, up to its horizon. That is at least its position,
    and at most the last position of its sequence in this step. Horizons never fall within a sequence. A window still
    counts back from the token's own position. Only `attend` takes horizons, and a token whose horizon is its position
    gets the same bits as without them.
    """

    positions: Int[Array, " tokens"]
    starts: Int[Array, " sequences+1"]
    page_table: Int[Array, "sequences pages"]
    horizons: Int[Array, " tokens"] | None = None


class PartialAttention(NamedTuple):
    """Attention over some of the keys, in float32. The logs of the softmax's denominators let two be merged."""

    outputs: Float[Array, "rows heads head_size"]
    log_totals: Float[Array, "rows heads"]


class StateBatch(NamedTuple):
    """The recurrent states that a step reads and writes, as slots of a pool. `starts` is as in `Batch`.

    Sequence i starts from the state in slot reads[i], and the state after token t goes to slot writes[t]. Slot 0 is the
    null slot and may hold any bits: reading it gives a state of zeros, and a token that names it keeps no state.

    No slot is written twice in a step. A slot that is read may be written only by its one reader, at any token. A slot
    that is out of range is not touched, and the output of the token that needed it is NaN.
    """

    starts: Int[Array, " sequences+1"]
    reads: Int[Array, " sequences"]
    writes: Int[Array, " tokens"]


class RecurrenceWeights(NamedTuple):
    """A float32 value for each value head. Checkpoints call them A_log, dt_bias and D."""

    log_decay: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    skip: Float[Array, " heads"] | None


@dataclass(frozen=True)
class Recurrence:
    """The rule that updates a recurrent state: gated DeltaNet's or Mamba-2's."""

    rule: Literal["delta", "mamba"]

    def check(self, strengths: Array | None, weights: RecurrenceWeights) -> None:
        """Raises while tracing if the optional operands do not suit the rule."""
        is_delta = self.rule == "delta"
        if (strengths is not None) != is_delta or (weights.skip is None) != is_delta:
            raise ValueError("the delta rule takes strengths and no skip, and the Mamba rule a skip and no strengths")


class SamplingOptions(NamedTuple):
    """The sampling options of each row of logits.

    `position` is the position of the token to choose. If `is_given` is set, nothing is drawn: the row reports the
    logprob of `given_token`, as prompt logprobs need. cpu/native/calls.h lists the same fields in the same order.
    """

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
    """The mask, the logit bias and the penalties' token history for each row.

    Token t is allowed if bit t % 32 of word t // 32 is set. A row's tokens so far are the first `history_length` of
    history[history_pages[row]], and later slots may hold any bits.
    """

    allowed: UInt32[Array, "rows words"]
    bias_ids: Int[Array, "rows biases"]
    bias_values: Float[Array, "rows biases"]
    history: Int[Array, "pool_pages page_size"]
    history_pages: Int[Array, "rows pages"]


class Samples(NamedTuple):
    """The sampler's results. `tokens` is always in range, even in an invalid row.

    The fields after `valid` are meaningful only in a valid row that set `wants_logprobs`.
    """

    tokens: Int[Array, " rows"]
    valid: Bool[Array, " rows"]
    logprobs: Float[Array, " rows"]
    ranks: Int[Array, " rows"]
    top_ids: Int[Array, "rows top"]
    top_logprobs: Float[Array, "rows top"]


class Backend(ABC):
    """The kernels for one kind of device.

    A kernel sees one device's shard of each array. It reports a fault through a flag or a NaN and never raises, because
    an error would delete the donated KV pool.
    """

    name: str
    padding_is_free: bool  # Whether padding rows cost no time, so that a few buckets are enough.

    @abstractmethod
    def describe(self) -> str:
        """Describes the back end for the start-up log."""

    def activation_dtype(self, model_dtype: DTypeLike) -> jnp.dtype:
        """The type of the hidden states between operations."""
        return jnp.dtype(jnp.float32)

    @abstractmethod
    def quantize(
        self,
        weights: Float[Array, "rows columns"],
        importance: Float[Array, " columns"],
        peak_codes: Float[Array, " candidates"],
        bits: int,
    ) -> tuple[UInt8[Array, "rows bytes"], Float[Array, "rows groups"]]:
        """Returns symmetric codes and their scales, as in `Quantized`, for groups of GROUP_MULTIPLE columns.

        Each of `peak_codes` defines a candidate scale, rounded to bfloat16, which maps the group's largest weight to a
        code of that magnitude. They come in fours. The candidate with the least sum of squared errors, each times its
        column's importance, wins. The scale is NaN if a weight is not finite. `bits` is 4, 5, 6 or 8.
        """

    @abstractmethod
    def pack(self, matrices: Matrices) -> Packed:
        """Converts matrices from the canonical layout to this back end's."""

    @abstractmethod
    def unpack(self, packed: Packed) -> Matrices:
        """The exact inverse of `pack`."""

    @abstractmethod
    def embed(self, tokens: Int[Array, " tokens"], table: Packed) -> Float[Array, "tokens inputs"]:
        """Looks up rows of a single packed matrix, in float32, so that a tied embedding is stored only once."""

    @abstractmethod
    def linear(
        self, inputs: Float[Array, "rows inputs"], packed: Packed, live: Int[Array, ""]
    ) -> tuple[Float[Array, "rows _"], ...]:
        """Returns activation(inputs @ weight.T + bias) for each matrix, or a single product for a gated pair."""

    @abstractmethod
    def adapted_linear(
        self, inputs: Float[Array, "sources inputs"], packed: Packed, rows: Dispatch | Int[Array, ""], addends: Addends
    ) -> tuple[Float[Array, "rows _"], ...]:
        """`linear` if `rows` counts the live rows, or else `grouped_linear`, with the addends before the activation."""

    @abstractmethod
    def grouped_linear(
        self, inputs: Float[Array, "sources inputs"], experts: Packed, dispatch: Dispatch
    ) -> Float[Array, "rows outputs"]:
        """Multiplies each row by its expert's matrix, and returns the rows in their unsorted order.

        The number of rows is a multiple of the number of sources, and row r reads inputs[r // (rows // sources)]. So a
        token's choices can share its input without copying it.
        """

    @abstractmethod
    def route(
        self,
        logits: Float[Array, "tokens experts"],
        top: int,
        renormalized: bool,
        live: Int[Array, ""],
        sigmoid: SigmoidRouter | None = None,
    ) -> tuple[Int[Array, "tokens top"], Float[Array, "tokens top"]]:
        """Returns each token's top experts and their weights, which are NaN if a logit is not finite.

        The weights come from a softmax, or with `sigmoid` they are the sigmoids without the bias. If `renormalized`,
        a token's weights sum to 1.
        """

    @abstractmethod
    def sort_by_expert(
        self, choices: Int[Array, "tokens top"], experts: int, live: Int[Array, ""]
    ) -> tuple[Dispatch, Bool[Array, "tokens top"]]:
        """Sorts the flattened choices by expert, so that row = token * top + choice.

        It also returns which choices are served: those of a live token whose expert is in range.
        """

    def route_and_sort(
        self,
        logits: Float[Array, "tokens experts"],
        top: int,
        renormalized: bool,
        first: Int[Array, ""] | int,
        held: int,
        live: Int[Array, ""],
        sigmoid: SigmoidRouter | None = None,
    ) -> Routing:
        """Runs `route` and then `sort_by_expert`, which a back end may fuse.

        This device holds `held` experts, starting at expert `first`.
        """
        choices, weights = self.route(logits, top, renormalized, live, sigmoid)
        return Routing(choices, weights, *self.sort_by_expert(choices - first, held, live))

    @abstractmethod
    def combine(
        self,
        outputs: Float[Array, "tokens top width"],
        weights: Float[Array, "tokens top"],
        served: Bool[Array, "tokens top"],
        live: Int[Array, ""],
    ) -> Float[Array, "tokens width"]:
        """Sums each token's weighted expert outputs. An unserved choice makes the sum NaN, which the step flags."""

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
        """Adds `update` to the residual stream `inputs`. Returns the norm of that sum, and the sum itself."""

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
        """Runs `norm` and then `linear`, which a back end may fuse. Returns the products and the residual sum."""
        normed, total = self.norm(inputs, update, weight, bias, kind, live)
        return self.linear(normed, packed, live), total

    @abstractmethod
    def gated_norm(
        self,
        inputs: Float[Array, "tokens groups size"],
        gates: Float[Array, "tokens groups size"],
        weight: Float[Array, "groups size"],
        epsilon: float,
        gate_first: bool,
        live: Int[Array, ""],
    ) -> Float[Array, "tokens groups size"]:
        """Returns rms_norm(inputs) * weight * silu(gates), where each group has its own norm.

        If `gate_first`, it returns rms_norm(inputs * silu(gates)) * weight.
        """

    @abstractmethod
    def pool_shape(self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike) -> PoolShape:
        """The shape of one layer's KV pool on one device. Its first axis is the page.

        `dtype` is the cache's. For float8_e4m3fn, float8_e5m2 and int8, the pool is a `QuantizedPool`.
        """

    def new_pool(self, shape: jax.ShapeDtypeStruct) -> Array:
        """Allocates one array of a pool. It may hold any bits, since no kernel uses a slot that it has not written."""
        return jax.lax.empty(shape.shape, shape.dtype)

    @abstractmethod
    def attend(
        self,
        queries: Float[Array, "tokens heads head_size"],
        keys: Float[Array, "tokens kv_heads head_size"] | None,
        values: Float[Array, "tokens kv_heads head_size"] | None,
        rotation: Float[Array, "tokens 2 half"],
        pool: Pool,
        batch: Batch,
        scale: float,
        window: int,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads head_size"], Pool]:
        """Applies RoPE, writes the keys and values to the pool, and attends to the last `window` positions.

        Returns the outputs and the updated pool. A page that is outside every query's window may hold any bits.
        A token reads its own key and value from the pool too, so they are rounded alike in every step.

        RoPE turns the first 2 * half features of a head, which may be none, and pairs the halves of those. `keys` and
        `values` are both None in a layer that reads a pool which an earlier layer wrote in this step. A head's sink is
        the unscaled score of one more key, which every token sees and whose value is zero.
        """

    def norm_and_attend(
        self,
        norms: HeadNorms | None,
        queries: Float[Array, "tokens heads head_size"],
        keys: Float[Array, "tokens kv_heads head_size"] | None,
        values: Float[Array, "tokens kv_heads head_size"] | None,
        rotation: Float[Array, "tokens 2 half"],
        pool: Pool,
        batch: Batch,
        scale: float,
        window: int,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads head_size"], Pool]:
        """Applies the QK norm, if there is one, and then runs `attend`. A back end may fuse the two."""
        if norms is not None:
            live = batch.starts[-1]
            queries, _ = self.norm(queries, None, norms.query, None, norms.kind, live)
            if keys is not None and norms.key is not None:
                keys, _ = self.norm(keys, None, norms.key, None, norms.kind, live)
        return self.attend(queries, keys, values, rotation, pool, batch, scale=scale, window=window, sinks=sinks)

    @abstractmethod
    def attend_bidirectional(
        self,
        queries: Float[Array, "tokens heads head_size"],
        keys: Float[Array, "tokens heads head_size"],
        values: Float[Array, "tokens heads head_size"],
        starts: Int[Array, " sequences+1"],
        scale: float,
    ) -> Float[Array, "tokens heads head_size"]:
        """Each token attends to all of its sequence, which lies whole in the step. `starts` is as in `Batch`."""

    @abstractmethod
    def attend_block(
        self,
        queries: Float[Array, "rows heads head_size"],
        keys: Float[Array, "rows heads head_size"],
        values: Float[Array, "rows heads head_size"],
        live: Int[Array, ""],
        live_keys: Int[Array, ""],
        scale: float,
        dtype: DTypeLike,
    ) -> PartialAttention:
        """Each live query attends to the first `live_keys` keys, of which there is at least one.

        `dtype` is the model's. The operands of the two products may be rounded to it.
        """

    @abstractmethod
    def latent_pool_shape(self, pages: int, page_size: int, key_size: int, dtype: DTypeLike) -> PoolShape:
        """The shape of one layer's pool for `attend_latent`. It is as in `pool_shape`, but never int8."""

    @abstractmethod
    def attend_latent(
        self,
        queries: Float[Array, "tokens heads key_size"],
        keys: Float[Array, "tokens key_size"],
        rotation: Float[Array, "tokens 2 half"],
        pool: Pool,
        batch: Batch,
        scale: float,
    ) -> tuple[Float[Array, "tokens heads latent_size"], Pool]:
        """DeepSeek's latent attention, in which all heads share one key whose latent part is also the value.

        A key is 2 * half features that RoPE turns as in `attend`, followed by the normed latent. It is stored once.
        DeepSeek-V3 has 64 and 512 of these, and pairs neighbours, so its 64 need their evens moved before their odds.

        The caller absorbs `kv_b_proj`, which is [key rows; value rows] x latent for each head. A head's query is its
        rotary features, followed by its other features times its key rows. Its output is a weighted sum of latents,
        which its value rows then multiply. Both products can be a `grouped_linear` with a head for an expert.
        """

    @abstractmethod
    def convolution_pool_shape(self, slots: int, channels: int, taps: int) -> jax.ShapeDtypeStruct:
        """The shape of one layer's pool for `convolve`, where `channels` counts all parts. The slot comes first."""

    @abstractmethod
    def convolve(
        self,
        inputs: tuple[Float[Array, "tokens _channels"], ...],
        weights: tuple[Float[Array, "_channels taps"], ...],
        biases: tuple[Float[Array, " _channels"], ...],
        activation: ConvolutionActivation,
        pool: Array,
        batch: StateBatch,
    ) -> tuple[tuple[Float[Array, "tokens _channels"], ...], Array]:
        """A causal, depthwise convolution of each part of the inputs. Returns the outputs and the updated pool.

        The last tap multiplies the token itself. Either each part has a bias or none has. A state is the last
        taps - 1 inputs of all the parts.
        """

    @abstractmethod
    def recurrence_pool_shape(self, slots: int, heads: int, key_size: int, value_size: int) -> jax.ShapeDtypeStruct:
        """The shape of one layer's pool for `recur`. Its first axis is the slot."""

    @abstractmethod
    def recur(
        self,
        queries: Float[Array, "tokens key_heads key_size"],
        keys: Float[Array, "tokens key_heads key_size"],
        values: Float[Array, "tokens heads value_size"],
        steps: Float[Array, "tokens heads"],
        strengths: Float[Array, "tokens heads"] | None,
        weights: RecurrenceWeights,
        kind: Recurrence,
        pool: Array,
        batch: StateBatch,
    ) -> tuple[Float[Array, "tokens heads value_size"], Array]:
        """Runs a recurrence a token at a time in float32. Returns the outputs and the updated pool.

        Each value head has a state S of [key_size, value_size], and neighbouring value heads share a key head. With
        dt = softplus(step + step_bias), a token first does S *= exp(-exp(log_decay) * dt).

        The delta rule scales q and k to unit length, with 1e-6 inside the root, and divides q by sqrt(key_size). It
        does S += outer(k, sigmoid(strength) * (v - k @ S)), and gives q @ S.

        The Mamba rule, whose q, k and v are called C, B and x, does S += outer(k, dt * v), and gives q @ S + skip * v.
        """

    @abstractmethod
    def sample(
        self,
        logits: Float[Array, "rows vocabulary"],
        options: SamplingOptions,
        edits: LogitEdits,
        live: Int[Array, ""],
        top_count: int,
        processed_logprobs: bool,
    ) -> Samples:
        """Chooses a token for each row, and reports the `top_count` likeliest.

        Logprobs come from the model's raw logits, or from the edited and filtered ones if `processed_logprobs`.
        """
