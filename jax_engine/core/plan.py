"""What passes between the scheduler and the runner: plain arrays, with no padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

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


def pack_bits(ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """A set of tokens as uint32 words: token t is bit t % 32 of word t // 32."""
    present = np.zeros(-(-vocab_size // 32) * 32, bool)
    present[list(ids)] = True
    return np.packbits(present, bitorder="little").view("<u4")


def _none() -> np.ndarray:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class LogitRows:
    """The positions that need logits. A sequence may have several. The mappings hold only the rows that have one."""

    tokens: np.ndarray  # each row's index among the step's tokens
    options: np.ndarray  # of ROW
    carry_slots: np.ndarray  # where each row's token stays on the device; slot 0 is never read
    allowed: dict[int, np.ndarray] = field(default_factory=dict)
    histories: dict[int, np.ndarray] = field(default_factory=dict)
    bias_ids: dict[int, np.ndarray] = field(default_factory=dict)
    bias_values: dict[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class StepPlan:
    tokens: np.ndarray
    positions: np.ndarray
    carry_slots: np.ndarray  # Where above 0, the token is the one that the step before left in this slot.
    starts: np.ndarray  # where each sequence's tokens begin, and then their total
    pages: np.ndarray  # all the sequences' pages, end to end
    page_counts: np.ndarray
    rows: LogitRows

    @classmethod
    def empty(cls) -> "StepPlan":
        rows = LogitRows(_none(), np.zeros(0, ROW), _none())
        return cls(_none(), _none(), _none(), np.zeros(1, np.int32), _none(), _none(), rows)

    @classmethod
    def scoring(cls, tokens: Sequence[int], start: int, page_size: int) -> "StepPlan":
        """One sequence on the pool's first pages, with a logit row for every token and nothing to sample."""
        indices, pages = np.arange(len(tokens)), np.arange(-(-(start + len(tokens)) // page_size)) + 1
        rows = LogitRows(indices, np.zeros(0, ROW), _none())
        return cls(np.array(tokens), start + indices, 0 * indices, np.array([0, len(tokens)]), pages, pages[-1:], rows)


@dataclass(frozen=True)
class StepResult:
    """`finite` has an entry for each token of the step, and the others for each logit row."""

    finite: np.ndarray
    tokens: np.ndarray = field(default_factory=_none)
    valid: np.ndarray = field(default_factory=_none)
    logprobs: np.ndarray = field(default_factory=_none)
    ranks: np.ndarray = field(default_factory=_none)
    top_ids: np.ndarray = field(default_factory=_none)
    top_logprobs: np.ndarray = field(default_factory=_none)
