"""What passes between the scheduler and the runner: plain arrays, with no padding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

MAX_LOGIT_BIASES = 1024

# One logit row's options. The last four change from row to row; the others are fixed for a sequence.
ROW = np.dtype(
    [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(f"{kind}_penalty", np.float32) for kind in ("repetition", "presence", "frequency")]
    + [("top_k", np.int32), ("seed_low", np.uint32), ("seed_high", np.uint32), ("choice", np.uint32)]
    + [(name, np.int32) for name in ("prompt_length", "bias_count", "wants_logprobs")]
    + [(name, np.int32) for name in ("position", "history_length", "is_given", "given_token")]
)
PLAIN_ROW = np.zeros(1, ROW)  # greedy, with nothing changed
PLAIN_ROW["top_p"] = PLAIN_ROW["repetition_penalty"] = 1


def pack_bits(ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """A set of tokens as uint32 words: token t is bit t % 32 of word t // 32."""
    present = np.zeros(-(-vocab_size // 32) * 32, bool)
    present[list(ids)] = True
    return np.packbits(present, bitorder="little").view("<u4")


def _none() -> np.ndarray:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class LogitRows:
    """The positions that need logits. A sequence may have several."""

    tokens: np.ndarray  # each row's index among the step's tokens
    options: np.ndarray  # of ROW


@dataclass(frozen=True)
class StepPlan:
    """The token sampled after the last of sequence i stays on the device, in carry slot i + 1, for the next step."""

    tokens: np.ndarray
    positions: np.ndarray
    starts: np.ndarray  # where each sequence's tokens begin, and then their total
    carry_slots: np.ndarray  # for each sequence; where above 0, its first token is the one in that slot
    pages: np.ndarray  # all the sequences' pages, end to end
    page_counts: np.ndarray
    rows: LogitRows

    @classmethod
    def empty(cls) -> "StepPlan":
        rows = LogitRows(_none(), np.zeros(0, ROW))
        return cls(_none(), _none(), np.zeros(1, np.int32), _none(), _none(), _none(), rows)

    @classmethod
    def scoring(cls, tokens: Sequence[int], start: int, page_size: int) -> "StepPlan":
        """One sequence on the pool's first pages, with a logit row for every token."""
        indices, pages = np.arange(len(tokens)), np.arange(-(-(start + len(tokens)) // page_size)) + 1
        rows = LogitRows(indices, PLAIN_ROW.repeat(len(tokens)))
        rows.options["position"] = start + indices + 1
        starts = np.array([0, len(tokens)])
        return cls(np.array(tokens), start + indices, starts, starts[:1], pages, pages[-1:], rows)


@dataclass(frozen=True)
class PlanEdits:
    """The masks and biases of the logit rows that have one. A mask that is short allows no later token."""

    allowed: dict[int, np.ndarray] = field(default_factory=dict)
    bias_ids: dict[int, np.ndarray] = field(default_factory=dict)
    bias_values: dict[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    """`finite` has an entry for each sequence of the step, and the other arrays for each logit row."""

    finite: np.ndarray
    tokens: np.ndarray
    valid: np.ndarray
    logprobs: np.ndarray
    ranks: np.ndarray
    top_ids: np.ndarray
    top_logprobs: np.ndarray
    seconds: float  # the device's time on this step, as the host saw it


class LaunchedStep(Protocol):
    """A step whose forward is on its way. It must be sampled before the next is launched."""

    def sample(self, edits: PlanEdits) -> None:
        """Launches the head and the sampler."""

    def read(self) -> StepResult:
        """Waits for the result."""


Launch = Callable[[StepPlan], LaunchedStep]

# Takes the tokens that a step could compute, and gives how many it should, so that the runner pads it little. That is
# never fewer than one for each sequence, and never less for a larger step.
Fit = Callable[[int], int]


def whole_step(tokens: int) -> int:
    """The `Fit` of a runner whose padding is free."""
    return tokens
