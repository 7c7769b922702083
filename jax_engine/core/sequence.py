"""One choice of one request: its tokens, how many of them are computed, and when it stops."""

import struct
from array import array
from dataclasses import dataclass, field

import numpy as np

from jax_engine.core.cache.prefix_cache import page_key
from jax_engine.core.masks import DeferredConstraint
from jax_engine.core.plan import PLAIN_ROW
from jax_engine.core.request.sampling import Sampling
from jax_engine.core.request.types import Detokenizer, Request
from jax_engine.core.updates import FinishReason, LogprobArrays, TokenLogprobs, Update

_NO_TOTALS = Update(0, 0, 0)[Update._fields.index("stop_reason") + 1 :]
_ROW_END = struct.Struct("4i")  # the fields of ROW that change from row to row


@dataclass(eq=False)
class SequenceGroup:
    """A live request, and what its choices have in common."""

    id: int
    request: Request
    sequences: dict[int, "Sequence"] = field(default_factory=dict)  # by choice; those begun and not yet ended
    begun: int = 0  # Choices after the first begin once the prompt is computed, so that they can share its pages.
    cached_tokens: int = 0
    scheduled_at: float | None = None
    prompt_logprobs: LogprobArrays = field(default_factory=LogprobArrays)
    prompt_keys: list[bytes] = field(default_factory=list)

    def end(self, choice: int, reason: FinishReason, stop_reason: str | None, text: str = "") -> Update:
        return Update(self.id, choice, self.cached_tokens, text=text, finish_reason=reason, stop_reason=stop_reason)


def _row_start(**options: object) -> bytes:
    row = PLAIN_ROW.copy()
    for name, value in options.items():
        row[name] = value
    return row.tobytes()[: -_ROW_END.size]


_SCORING = _row_start(wants_logprobs=True)


def _choosing(sampling: Sampling, choice: int, prompt_length: int) -> bytes:
    return _row_start(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        top_k=sampling.top_k,
        seed_low=sampling.seed & 0xFFFFFFFF,
        seed_high=sampling.seed >> 32 & 0xFFFFFFFF,
        choice=choice,
        prompt_length=prompt_length,
        bias_count=len(sampling.bias_ids),
        wants_logprobs=sampling.logprobs is not None,
    )


class Sequence:
    """It holds nothing of its prompt's size until `load`, since thousands may be waiting with one long prompt."""

    def __init__(self, job: SequenceGroup, choice: int) -> None:
        request, sampling = job.request, job.request.sampling
        self.job = job
        self.choice = choice
        self.sampling = sampling
        self.tenant = request.tenant
        self.order = (request.priority, job.id, choice)
        self.prompt_length = len(request.prompt)
        self.tokens = array("i")
        self.last_position = self.prompt_length + sampling.max_tokens - 1  # Its token is never computed.
        self.constraints = [make() for make in request.constraints]
        self.is_edited = bool(sampling.allowed_early is not None or len(sampling.bias_ids) or self.constraints)
        self.deferred: DeferredConstraint | None = (
            None  # the one of its constraints whose masks come from another thread
        )
        self.sits_out = False  # It keeps its pages, but has no part in a step until its mask is there.
        self.ticket: int | None = None  # its place among all sequences, from when it started or first lacked pages
        self.next_try = 0  # the attempt at admission before which its cached pages are not looked for again
        self.computed = 0  # tokens whose keys and values are in the pool, or will be once the launched steps have run
        self.carry_slot = 0  # where its last step leaves its next token on the device
        self.drafts = 0  # of the last tokens. There are none between steps.
        self.may_draft, self.was_preempted = True, False
        self.draft_computed = 0  # as `computed`, in the draft model's pool
        self.draft_steps = self.drafted = self.accepted = 0
        self.pages = array("i")
        self.published = 0  # pages that have been offered to the prefix cache
        self._choosing = b""
        self._penalised = sampling.penalised
        self._keys = job.prompt_keys
        self._detokenizer: Detokenizer | None = None

    def load(self, page_size: int) -> None:
        if not self.tokens:
            self.tokens = array("i", self.job.request.prompt)
            self._choosing = _choosing(self.sampling, self.choice, self.prompt_length)
            if self.choice:  # The first choice goes on to add the keys of its own answer.
                self._keys = self.job.prompt_keys[: self.prompt_length // page_size]

    @property
    def length(self) -> int:
        return len(self.tokens) or self.prompt_length

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def first_needing_logits(self) -> int:
        """Every logit from this position on is wanted, so the prefix cache can serve only the tokens before it."""
        scored = len(self.job.prompt_logprobs)
        if self.sampling.prompt_logprobs is not None and scored < self.prompt_length - 1:
            return scored
        return len(self.tokens) - 1

    def page_identity(self, index: int, page_size: int) -> tuple[bytes, bytes]:
        """A full page's key and tokens. Ask for them in order."""
        tokens = self.tokens[index * page_size : (index + 1) * page_size].tobytes()
        if index == len(self._keys):
            self._keys.append(page_key(self._keys[-1] if index else self.job.request.cache_root or b"", tokens))
        return self._keys[index], tokens

    def row(self, position: int) -> bytes:
        """The ROW that gives the token at this position. One of the prompt's is scored rather than chosen."""
        if position < self.prompt_length:
            return _SCORING + _ROW_END.pack(position, 0, True, self.tokens[position])
        return self._choosing + _ROW_END.pack(position, position * self._penalised, False, 0)

    def allowed(self, position: int) -> np.ndarray | None:
        """The tokens that may stand at this position, if not all may."""
        sampling = self.sampling
        mask = sampling.allowed_early if position - self.prompt_length < sampling.min_tokens else sampling.allowed
        for constraint in self.constraints:
            own = constraint.allowed(self.tokens, position)
            mask = own if mask is None else mask & own
        return mask

    def add_draft(self, token: int) -> None:
        self.tokens.append(token)
        self.drafts += 1

    def take_drafts(self) -> "array[int]":
        known = len(self.tokens) - self.drafts
        drafts, self.drafts = self.tokens[known:], 0
        del self.tokens[known:]
        for constraint in self.constraints:
            constraint.rewind(known)
        return drafts

    def append(self, token: int, score: TokenLogprobs | None) -> Update:
        """Commits one token. The stream and the whole answer both come from here."""
        sampling, job, position = self.sampling, self.job, len(self.tokens)
        if position == self.prompt_length and job.request.detokenizer:
            self._detokenizer = job.request.detokenizer(job.request.prompt, sampling)
        self.tokens.append(token)
        reason: FinishReason | None = None
        stop_reason: int | str | None = None
        if token in sampling.eos_token_ids:
            reason = "stop"
        elif token in sampling.stop_token_ids:
            reason, stop_reason = "stop", token
        text = ""
        if self._detokenizer and (reason is None or sampling.include_stop_str_in_output):
            text, stop = self._detokenizer.push(token, position - self.prompt_length >= sampling.min_tokens)
            if stop is not None:
                reason, stop_reason = "stop", stop
        if reason is None and position == self.last_position:
            reason = "length"
        if reason is not None:
            text += self.flush()
        logprobs = (score,) if score else ()
        scored = (
            job.prompt_logprobs if position == self.prompt_length and sampling.prompt_logprobs is not None else None
        )
        fields = job.id, self.choice, job.cached_tokens, (token,), text, logprobs, scored, reason, stop_reason
        return tuple.__new__(Update, fields + _NO_TOTALS)  # It takes half the time of Update(...).

    def flush(self) -> str:
        return self._detokenizer.flush() if self._detokenizer else ""
