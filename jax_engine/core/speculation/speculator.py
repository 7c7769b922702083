"""Chooses the number of drafts for each sequence that gives the most expected tokens a second, and verifies them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jax_engine.core.limits import Limits
from jax_engine.core.plan import Fit
from jax_engine.core.planning import Chunk
from jax_engine.core.scheduler import Scheduler
from jax_engine.core.sequence import Sequence
from jax_engine.core.speculation.drafter import Drafter, DraftEstimate
from jax_engine.core.speculation.forced import ForcedDrafter

_HALF_LIFE = 32  # tokens. A history fades, so drafting is tried again for a sequence whose drafts kept failing.
_PRIOR_WEIGHT = 4  # The drafter's estimate of the chance counts as this many trials.
_MIN_GAIN = 1.03  # A smaller speed-up is within the error of the measured costs.


@dataclass
class _AcceptanceHistory:
    """How many of a sequence's drafts were tested and accepted, as of a position. Older ones count for less."""

    hits: float = 0
    trials: float = 0
    position: int = 0

    def faded(self, position: int) -> tuple[float, float]:
        kept = 0.5 ** (abs(position - self.position) / _HALF_LIFE)
        return self.hits * kept, self.trials * kept

    def add(self, position: int, drafts: int, accepted: int) -> None:
        hits, trials = self.faded(position)
        self.hits = hits + accepted
        self.trials = trials + min(accepted + 1, drafts)  # The drafts after the first rejected one were never tested.
        self.position = position


class _Candidate(NamedTuple):
    """One draft that could be made."""

    chance: float  # that this draft and those before it are all accepted
    depth: int  # 1 for a sequence's first draft in the step
    sequence: Sequence
    drafter: Drafter
    estimate: DraftEstimate


def _drafting_seconds(candidates: list[_Candidate]) -> list[float]:
    """Entry i is the time that it takes to draft the first i candidates."""
    totals = [0.0]
    round_seconds = 0.0  # The sequences share the rounds, so only a draft that is the deepest so far adds one.
    for _, depth, _, _, estimate in candidates:
        more_round_seconds = max(depth * estimate.seconds_per_round - round_seconds, 0)
        round_seconds += more_round_seconds
        seconds_once = estimate.seconds_once if depth == 1 else 0
        totals.append(totals[-1] + more_round_seconds + estimate.seconds_per_token + seconds_once)
    return totals


class Speculator:
    """Adds drafts to steps. Tokens that a grammar forces are drafted even when there is no other drafter."""

    def __init__(self, limits: Limits, scheduler: Scheduler, drafter: Drafter | None, fit: Fit) -> None:
        self._costs = scheduler.costs
        self._budget = limits.max_num_batched_tokens
        self._fit = fit
        self._scheduler = scheduler
        self._drafters: list[Drafter] = [ForcedDrafter(), *([drafter] if drafter else [])]
        self._histories: WeakKeyDictionary[Sequence, dict[str | int, _AcceptanceHistory]] = WeakKeyDictionary()
        self._unverified: dict[Sequence, _AcceptanceHistory] = {}  # the history that each sequence's drafts will join

    def would_draft(self) -> bool:
        """Whether it pays to give up overlap and read the step in flight, since drafts must follow its tokens.

        This is a forecast made without those tokens, so `add_drafts` has to decide again.
        """
        running = self._scheduler.running
        decoding = (sequence for sequence in running if sequence.computed >= len(sequence.tokens))
        return bool(self._choose(decoding, len(running)))

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk] | None:
        """Returns the chunks extended by drafts, or None if there are no drafts. No step may be in flight."""
        decoding = (sequence for sequence, start, _, _ in chunks if start + 1 == len(sequence.tokens))
        tokens = sum(end - start for _, start, _, end in chunks)
        wanted: dict[Drafter, Counter[Sequence]] = defaultdict(Counter)
        self._unverified = {}
        for _, depth, sequence, drafter, estimate in self._choose(decoding, tokens):
            if self._scheduler.cache.reserve(sequence, sequence.computed + depth, len(self._scheduler.running)):
                wanted[drafter][sequence] += 1
                self._unverified[sequence] = self._histories[sequence][estimate.kind]
        for drafter, lengths in wanted.items():
            drafter.draft(lengths)
        if not any(sequence.drafts for sequence in self._unverified):
            return None
        return [(sequence, start, logits_start, end + sequence.drafts) for sequence, start, logits_start, end in chunks]

    def verify(self, sequence: Sequence, rows: range, tokens: list[int], valid: list[bool], finite: bool) -> range:
        """Accepts drafts for as long as the model sampled the same tokens, and returns the rows to commit.

        Those are the row of each accepted draft and the one after them.
        """
        drafts = sequence.take_drafts()
        accepted = 0
        for row, draft in zip(rows, drafts, strict=False):
            if not (finite and valid[row] and tokens[row] == draft):
                break
            accepted += 1
        self._unverified.pop(sequence).add(len(sequence.tokens), len(drafts), accepted)
        sequence.draft_steps += 1
        sequence.drafted += len(drafts)
        sequence.accepted += accepted
        if finite:
            rows = rows[: accepted + 1]
        else:  # A draft may have caused it, so the sequence repeats the step and gets no more drafts.
            rows = rows[:0]
            sequence.may_draft = False
        sequence.computed = len(sequence.tokens) - 1 + len(rows)
        sequence.draft_computed = min(sequence.draft_computed, sequence.computed)
        return rows

    def _candidates(self, sequence: Sequence) -> Iterable[_Candidate]:
        """The possible drafts from the first drafter that has any for this sequence."""
        for drafter in self._drafters:
            if estimate := drafter.estimate(sequence):
                histories = self._histories.setdefault(sequence, defaultdict(_AcceptanceHistory))
                hits, trials = histories[estimate.kind].faded(len(sequence.tokens))
                chance = (hits + _PRIOR_WEIGHT * estimate.chance) / (trials + _PRIOR_WEIGHT)
                depths = range(1, min(estimate.length, sequence.last_position - len(sequence.tokens)) + 1)
                return (_Candidate(chance**depth, depth, sequence, drafter, estimate) for depth in depths)
        return ()

    def _choose(self, sequences: Iterable[Sequence], tokens: int) -> list[_Candidate]:
        """The likeliest drafts, up to the number that is best for a step that has `tokens` without them."""
        has_drafter = len(self._drafters) > 1  # besides the `ForcedDrafter`, which needs a constraint
        eligible = [sequence for sequence in sequences if sequence.may_draft and (has_drafter or sequence.constraints)]
        if not eligible or not self._costs.knows(tokens):  # A step with no drafts comes first, to compare with.
            return []
        candidates = [candidate for sequence in eligible for candidate in self._candidates(sequence)]
        candidates.sort(key=lambda candidate: -candidate.chance)
        candidates = candidates[: max(self._budget - tokens, 0)]
        if not candidates:
            return []
        # Entry i of each of these is for a step with the first i candidates.
        expected_tokens = np.cumsum([tokens, *(candidate.chance for candidate in candidates)])
        step_seconds = self._costs.seconds(tokens + np.arange(len(expected_tokens)))
        rates = expected_tokens / (step_seconds + _drafting_seconds(candidates))
        count = max(self._fit(tokens + int(rates.argmax())) - tokens, 0)
        return candidates[:count] if rates[count] > rates[0] * _MIN_GAIN else []
