"""Gives each sequence as many drafts as raise the step's expected tokens a second, or none, and verifies them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jax_engine.core.config import Limits
from jax_engine.core.plan import Fit
from jax_engine.core.planning import Chunk
from jax_engine.core.scheduler import Scheduler
from jax_engine.core.sequence import Sequence
from jax_engine.core.speculation.costs import StepCosts
from jax_engine.core.speculation.drafter import Drafter, DraftEstimate
from jax_engine.core.speculation.forced import ForcedDrafter

_HALF_LIFE = 32  # tokens. A record fades, so a sequence that was given up on is tried again.
_PRIOR_WEIGHT = 4  # The offer's own chance counts as this many trials.
_LEAST_GAIN = 1.03  # A smaller one is within the error of the costs.


@dataclass
class _Record:
    hits: float = 0
    trials: float = 0
    position: int = 0

    def faded(self, position: int) -> tuple[float, float]:
        kept = 0.5 ** (abs(position - self.position) / _HALF_LIFE)
        return self.hits * kept, self.trials * kept

    def add(self, position: int, drafts: int, accepted: int) -> None:
        """Those after the first rejected draft were never put to the test."""
        hits, trials = self.faded(position)
        self.hits, self.trials, self.position = hits + accepted, trials + min(accepted + 1, drafts), position


class _Candidate(NamedTuple):
    chance: float  # that this draft and those before it are all accepted
    depth: int
    sequence: Sequence
    drafter: Drafter
    offer: DraftEstimate


class Speculator:
    def __init__(self, limits: Limits, scheduler: Scheduler, drafter: Drafter | None, fit: Fit) -> None:
        self.costs = StepCosts()
        self._budget = limits.max_num_batched_tokens
        self._fit = fit
        self._scheduler = scheduler
        self._drafters: list[Drafter] = [ForcedDrafter(), *([drafter] if drafter else [])]
        self._records: WeakKeyDictionary[Sequence, dict[str | int, _Record]] = WeakKeyDictionary()
        self._in_use: dict[Sequence, _Record] = {}

    def would_draft(self) -> bool:
        """Whether it pays to wait for the unread step's tokens, which drafts must follow.

        It is a forecast from offers that lack those tokens, so `add_drafts` has to ask again.
        """
        running = self._scheduler.running
        return bool(self._choose((s for s in running if s.computed >= len(s.tokens)), len(running)))

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk] | None:
        """The chunks with drafts after their tokens, or None if there are to be none. Every token must be known."""
        decoding = (sequence for sequence, start, _, _ in chunks if start + 1 == len(sequence.tokens))
        tokens = sum(end - start for _, start, _, end in chunks)
        wanted: dict[Drafter, Counter[Sequence]] = defaultdict(Counter)
        self._in_use = {}
        for _, depth, sequence, drafter, offer in self._choose(decoding, tokens):
            if self._scheduler.reserve(sequence, sequence.computed + depth):
                wanted[drafter][sequence] += 1
                self._in_use[sequence] = self._records[sequence][offer.kind]
        for drafter, lengths in wanted.items():
            drafter.draft(lengths)
        if not any(sequence.drafts for sequence in self._in_use):
            return None
        return [(sequence, start, first, end + sequence.drafts) for sequence, start, first, end in chunks]

    def verify(self, sequence: Sequence, rows: range, tokens: list[int], valid: list[bool], finite: bool) -> range:
        """Returns the rows to commit: the first, and each that follows drafts which the rows before it also chose."""
        drafts, accepted = sequence.take_drafts(), 0
        for row, draft in zip(rows, drafts, strict=False):
            if not (finite and valid[row] and tokens[row] == draft):
                break
            accepted += 1
        self._in_use.pop(sequence).add(len(sequence.tokens), len(drafts), accepted)
        sequence.draft_steps += 1
        sequence.drafted += len(drafts)
        sequence.accepted += accepted
        if finite:
            rows = rows[: accepted + 1]
        else:  # A draft may be what was not finite, so the step is repeated without any.
            rows, sequence.may_draft = rows[:0], False
        sequence.computed = len(sequence.tokens) - 1 + len(rows)
        sequence.draft_computed = min(sequence.draft_computed, sequence.computed)
        return rows

    def _candidates(self, sequence: Sequence) -> Iterable[_Candidate]:
        for drafter in self._drafters:
            if offer := drafter.offer(sequence):
                records = self._records.setdefault(sequence, defaultdict(_Record))
                hits, trials = records[offer.kind].faded(len(sequence.tokens))
                chance = (hits + _PRIOR_WEIGHT * offer.chance) / (trials + _PRIOR_WEIGHT)
                depths = range(1, min(offer.length, sequence.last_position - len(sequence.tokens)) + 1)
                return (_Candidate(chance**depth, depth, sequence, drafter, offer) for depth in depths)
        return ()

    def _choose(self, sequences: Iterable[Sequence], tokens: int) -> list[_Candidate]:
        """The likeliest drafts, up to the number that is best for a step that has `tokens` without them."""
        everyone = len(self._drafters) > 1
        asked = [each for each in sequences if each.may_draft and (everyone or each.constraints)]
        if not asked or not self.costs.knows(tokens):  # A step with no drafts comes first, to compare with.
            return []
        candidates = [candidate for sequence in asked for candidate in self._candidates(sequence)]
        candidates = sorted(candidates, key=lambda candidate: -candidate.chance)[: max(self._budget - tokens, 0)]
        if not candidates:
            return []
        drafting, rounds = [0.0], 0.0
        for _, depth, _, _, offer in candidates:
            more_rounds = max(depth * offer.seconds_a_round - rounds, 0)
            rounds += more_rounds
            drafting.append(drafting[-1] + more_rounds + offer.seconds_a_token + offer.seconds_once * (depth == 1))
        yields = np.cumsum([tokens, *(candidate.chance for candidate in candidates)])
        rates = yields / (self.costs.seconds(tokens + np.arange(len(yields))) + drafting)
        count = max(self._fit(tokens + int(rates.argmax())) - tokens, 0)
        return candidates[:count] if rates[count] > rates[0] * _LEAST_GAIN else []
