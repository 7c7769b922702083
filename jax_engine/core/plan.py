"""What passes between the scheduler and the runner: plain arrays, with no padding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from jax_engine.core.limits import Limits, pages_behind

MAX_LOGIT_BIASES = 1024

# The sampling options of one logit row, which the kernels' `SamplingOptions` mirrors. The last four change from row to
# row, and the others are fixed for a sequence. A row for a prompt logprob has `is_given` set: it samples nothing, and
# reports the logprob of `given_token`. docs/architecture.md lists what a new option touches.
ROW = np.dtype(
    [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(f"{kind}_penalty", np.float32) for kind in ("repetition", "presence", "frequency")]
    + [("top_k", np.int32), ("seed_low", np.uint32), ("seed_high", np.uint32), ("choice", np.uint32)]
    + [(name, np.int32) for name in ("prompt_length", "bias_count", "wants_logprobs")]
    + [(name, np.int32) for name in ("position", "history_length", "is_given", "given_token")]
)
PLAIN_ROW = np.zeros(1, ROW)  # greedy, with no penalty, filter or bias
PLAIN_ROW["top_p"] = PLAIN_ROW["repetition_penalty"] = 1


def pack_bits(ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """A set of tokens as uint32 words: token t is bit t % 32 of word t // 32."""
    present = np.zeros(-(-vocab_size // 32) * 32, bool)
    present[list(ids)] = True
    return np.packbits(present, bitorder="little").view("<u4")


def _no_indices() -> np.ndarray:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class LogitRows:
    """The positions that need logits. A sequence may have several."""

    tokens: np.ndarray  # each row's index among the step's tokens
    options: np.ndarray  # of ROW


@dataclass(frozen=True)
class StepPlan:
    """One step's inputs: the chunks of all its sequences, end to end.

    The token that the step samples last for sequence i stays on the device, in slot i + 1 of an array called the carry.
    The next step can take it from there, and so can be launched before the host has read this one.

    A sequence may write the state slot that it reads, at any one of its tokens. Several may read one slot, and then
    none writes it. No slot is written twice. The arrays of a cache group that the model lacks are empty.
    """

    tokens: np.ndarray
    positions: np.ndarray
    starts: np.ndarray  # where each sequence's tokens begin, and then their total
    carry_slots: np.ndarray  # for each sequence, the slot that holds its first token, or 0 if `tokens` has it
    pages: np.ndarray  # all the sequences' pages, end to end
    page_counts: np.ndarray  # for each sequence
    rows: LogitRows
    # As `pages`, for the window layers. It has the null page where a sequence has given a page back or has none yet.
    window_pages: np.ndarray = field(default_factory=_no_indices)
    # For each sequence, the slot with the recurrent state that its chunk starts from, or 0 for a state of zeros.
    state_reads: np.ndarray = field(default_factory=_no_indices)
    # For each token, the slot that gets the recurrent state after it, or 0 if that state is not kept.
    state_writes: np.ndarray = field(default_factory=_no_indices)
    # For each sequence, the slot of its adapter, or 0. It may be empty if no sequence has one.
    adapter_slots: np.ndarray = field(default_factory=_no_indices)
    # For each sequence, the position from which its tokens have the type 1. It may be empty if none has that type.
    second_segments: np.ndarray = field(default_factory=_no_indices)
    # The indices of the image tokens, and the features that replace their embeddings.
    image_tokens: np.ndarray = field(default_factory=_no_indices)
    features: np.ndarray = field(default_factory=_no_indices)
    # For each token, the last position that it sees. It may be empty if each sees up to its own.
    horizons: np.ndarray = field(default_factory=_no_indices)
    # For each token, its RoPE positions in time, row and column. It may be empty if all are the token's position.
    grid_positions: np.ndarray = field(default_factory=_no_indices)

    @classmethod
    def empty(cls) -> "StepPlan":
        return cls(
            tokens=_no_indices(),
            positions=_no_indices(),
            starts=np.zeros(1, np.int32),
            carry_slots=_no_indices(),
            pages=_no_indices(),
            page_counts=_no_indices(),
            rows=LogitRows(_no_indices(), np.zeros(0, ROW)),
        )

    @classmethod
    def of_one_sequence(cls, tokens: Sequence[int], start: int, limits: Limits) -> "StepPlan":
        """Computes these tokens from position `start`, with a logit row for every token.

        It overwrites the pools' first pages. If `start` is not 0, the step before must be such a plan that ended there.
        """
        indices = np.arange(len(tokens))
        page_count = -(-(start + len(tokens)) // limits.block_size)
        rows = LogitRows(indices, PLAIN_ROW.repeat(len(tokens)))
        rows.options["position"] = start + indices + 1
        plan = cls(
            tokens=np.array(tokens),
            positions=start + indices,
            starts=np.array([0, len(tokens)]),
            carry_slots=np.array([0]),
            pages=np.arange(1, page_count + 1),
            page_counts=np.array([page_count]),
            rows=rows,
        )
        if limits.window:
            plan = replace(plan, window_pages=_window_ring(start, page_count, limits))
        if limits.state_slots:
            writes = np.where(indices == len(tokens) - 1, 1, 0)
            plan = replace(plan, state_reads=np.array([1 if start else 0]), state_writes=writes)
        return plan


def _window_ring(start: int, page_count: int, limits: Limits) -> np.ndarray:
    """A window table that uses the pool as a ring, so that consecutive chunks agree on where each page is."""
    first = max(start // limits.block_size - pages_behind(limits.window, limits.block_size), 0)
    if page_count - first > limits.window_pages:
        raise ValueError(f"the chunk needs {page_count - first} window pages, and the pool has {limits.window_pages}")
    columns = np.arange(page_count)
    return np.where(columns >= first, 1 + columns % limits.window_pages, 0)


@dataclass(frozen=True)
class PlanEdits:
    """The token masks and logit biases of the rows that have any, by row. A mask allows no id beyond its end."""

    allowed: dict[int, np.ndarray] = field(default_factory=dict)
    bias_ids: dict[int, np.ndarray] = field(default_factory=dict)
    bias_values: dict[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    """What a step computed. `finite` has an entry for each sequence, and the other arrays for each logit row."""

    finite: np.ndarray  # whether the final hidden states of all the sequence's tokens are finite
    tokens: np.ndarray
    valid: np.ndarray  # false if the row had no usable logit, as when its mask allows nothing
    logprobs: np.ndarray
    ranks: np.ndarray
    top_ids: np.ndarray
    top_logprobs: np.ndarray
    seconds: float  # the device's time on this step, as the host saw it


@dataclass(frozen=True)
class PoolingResult:
    """What a step of a model that pools computed. `finite` and `seconds` are as in `StepResult`."""

    finite: np.ndarray
    hidden: np.ndarray  # the final hidden state of each row
    seconds: float


class LaunchedStep(Protocol):
    """A step whose forward has been dispatched. It must be sampled before the next step is launched."""

    def sample(self, edits: PlanEdits) -> None:
        """Launches the head and the sampler."""

    def read(self) -> StepResult | PoolingResult:
        """Waits for the result."""


Launch = Callable[[StepPlan], LaunchedStep]

# Maps the number of tokens that a step could compute to the number that it should, so that the runner adds little
# padding. The result leaves a token for each running sequence, and never falls as the argument rises.
Fit = Callable[[int], int]


def whole_step(tokens: int) -> int:
    """The `Fit` of a runner whose padding is free."""
    return tokens
