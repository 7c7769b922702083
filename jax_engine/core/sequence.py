"""One choice of one request: its tokens, how many of them are computed, and when it stops."""

import struct
from array import array
from collections import abc
from dataclasses import dataclass, field

import numpy as np

from jax_engine.core.cache.prefix_cache import page_key
from jax_engine.core.events import Event
from jax_engine.core.masks import DeferredConstraint
from jax_engine.core.plan import PLAIN_ROW, ROW
from jax_engine.core.request.pooling import PooledStates
from jax_engine.core.request.sampling import Sampling
from jax_engine.core.request.types import Detokenizer, Request
from jax_engine.core.updates import FinishReason, LogprobArrays, TokenLogprobs, Update

_UPDATE_DEFAULTS = Update(0, 0, 0)[Update._fields.index("draft_steps") :]  # of the fields that only a last update sets

# The fields of ROW that change from row to row. Filling them by name through NumPy would be too slow for every token.
_ROW_END = struct.Struct("4i")
assert (ROW.names or ())[-4:] == ("position", "history_length", "is_given", "given_token"), "see `row_options`"


@dataclass(eq=False)
class SequenceGroup:
    """A live request, and what its choices have in common."""

    id: int
    request: Request
    is_streamed: bool = False  # Someone reads its tokens as they come, so others' prompts must not make it stall.
    sequences: dict[int, "Sequence"] = field(default_factory=dict)  # by choice; those that have started and not ended
    started_choices: int = 0  # Choices after the first start once the prompt is computed, so that they share its pages.
    cached_tokens: int = 0
    encoded_tokens: int = 0
    scheduled_at: float | None = None
    prompt_logprobs: LogprobArrays = field(default_factory=LogprobArrays)
    first_choice_page_keys: list[bytes] = field(default_factory=list)  # The other choices copy those of the prompt.

    def final_update(self, choice: int, reason: FinishReason, stop_reason: str | None) -> Update:
        return Update(self.id, choice, self.cached_tokens, finish_reason=reason, stop_reason=stop_reason)


def _row_start(**options: object) -> bytes:
    """The bytes of the ROW fields that are fixed for a sequence."""
    row = PLAIN_ROW.copy()
    for name, value in options.items():
        row[name] = value
    return row.tobytes()[: -_ROW_END.size]


_PROMPT_LOGPROB_ROW_START = _row_start(wants_logprobs=True)


def _sampling_row_start(sampling: Sampling, choice: int, prompt_length: int) -> bytes:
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
    """One choice of a request. Thousands may wait with one long prompt, so it copies that only in `load_prompt`."""

    def __init__(self, group: SequenceGroup, choice: int) -> None:
        request = group.request
        sampling = request.sampling
        self.group = group
        self.choice = choice
        self.sampling = sampling
        self.tenant = request.tenant
        self.order = (request.priority, group.id, choice)  # Within a tenant, the lowest is the most urgent.
        self.prompt_length = len(request.prompt)
        self.tokens = array("i")  # the prompt, the answer so far, and any drafts
        self.last_position = self.prompt_length + sampling.max_tokens - 1  # The token there is never a step's input.

        self.adapter = request.adapter
        self.adapter_slot = 0  # while it runs
        self.crops = request.crops
        self.encodes_only = request.encodes_only
        self.features: dict[int, np.ndarray] = {}  # of the crops that its chunks have reached, by their positions
        self.pooled = PooledStates(request.pooling, self.prompt_length) if request.pooling else None

        self.constraints = [make() for make in request.constraints]
        self.has_edits = bool(sampling.allowed_early is not None or len(sampling.bias_ids) or self.constraints)
        self.deferred: DeferredConstraint | None = None  # the constraint whose masks come from another thread
        self.is_paused = False  # While it waits for a mask, it keeps its pages but is in no step.

        self.ticket: int | None = None  # taken when it starts or first lacks pages, and again when it is preempted
        self.next_attempt = 0  # The scheduler does not look for room again before this attempt at admission.
        self.was_preempted = False
        self.computed = 0  # tokens whose keys and values are in the pool, or will be once the launched steps have run
        self.carry_slot = 0  # where its latest step leaves the sampled token on the device
        self.pages = array("i")  # in the full cache group
        self.published = 0  # how many of its pages are known to be finite, and were offered to the prefix cache

        self.drafts = 0  # how many of its last tokens are drafts; none are between steps
        self.may_draft = True
        self.draft_computed = 0  # as `computed`, in the draft model's pool
        self.draft_steps = self.drafted = self.accepted = 0  # the totals that its final update reports

        self._row_start = b""
        self._penalised = sampling.penalised
        self._page_keys = group.first_choice_page_keys
        self._detokenizer: Detokenizer | None = None

    def load_prompt(self, page_size: int) -> None:
        if not self.tokens:
            self.tokens = array("i", self.group.request.prompt)
            self._row_start = _sampling_row_start(self.sampling, self.choice, self.prompt_length)
            if self.choice:
                self._page_keys = self.group.first_choice_page_keys[: self.prompt_length // page_size]

    @property
    def length(self) -> int:
        return len(self.tokens) or self.prompt_length

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def second_segment(self) -> int:
        """The position from which its tokens have the type 1."""
        pooling = self.group.request.pooling
        return pooling.second_segment if pooling and pooling.second_segment is not None else self.prompt_length

    @property
    def first_needing_logits(self) -> int:
        """The first position whose output is still needed. The prefix cache can serve only the tokens before it."""
        if self.pooled:
            return self.pooled.next_position
        done = len(self.group.prompt_logprobs)
        if self.sampling.prompt_logprobs is not None and done < self.prompt_length - 1:
            return done
        return len(self.tokens) - 1

    def page_count(self, page_size: int) -> int:
        """How many pages its known tokens fill."""
        return -(-self.length // page_size)

    def page_key_and_tokens(self, index: int, page_size: int) -> tuple[bytes, bytes]:
        """What the prefix cache knows a full page by. Each key depends on the one before, so ask in order."""
        tokens = self.tokens[index * page_size : (index + 1) * page_size].tobytes()
        if index == len(self._page_keys):
            parent = self._page_keys[-1] if index else self.group.request.cache_root or b""
            crops = self.crops.digests(index * page_size, (index + 1) * page_size) if self.crops else b""
            self._page_keys.append(page_key(parent, tokens, crops))
        return self._page_keys[index], tokens

    def row_options(self, position: int) -> bytes:
        """The ROW that samples the token at this position or, within the prompt, gives that token's logprob."""
        if position < self.prompt_length:
            return _PROMPT_LOGPROB_ROW_START + _ROW_END.pack(position, 0, True, self.tokens[position])
        history_length = position if self._penalised else 0
        return self._row_start + _ROW_END.pack(position, history_length, False, 0)

    def allowed(self, position: int) -> np.ndarray | None:
        """The mask of the tokens that are allowed at this position, or None if all are."""
        sampling = self.sampling
        mask = sampling.allowed_early if position - self.prompt_length < sampling.min_tokens else sampling.allowed
        for constraint in self.constraints:
            constraint_mask = constraint.allowed(self.tokens, position)
            mask = constraint_mask if mask is None else mask & constraint_mask
        return mask

    def add_draft(self, token: int) -> None:
        self.tokens.append(token)
        self.drafts += 1

    def take_drafts(self) -> "array[int]":
        """Removes the drafts from the sequence, and returns them."""
        known = len(self.tokens) - self.drafts
        drafts = self.tokens[known:]
        self.drafts = 0
        del self.tokens[known:]
        for constraint in self.constraints:
            constraint.rewind(known)
        return drafts

    def append(self, token: int, token_logprobs: TokenLogprobs | None) -> Update:
        """Commits one token, detokenises it and checks the stop conditions."""
        sampling = self.sampling
        group = self.group
        position = len(self.tokens)
        if position == self.prompt_length and group.request.detokenizer:
            self._detokenizer = group.request.detokenizer(group.request.prompt, sampling)
        self.tokens.append(token)
        reason: FinishReason | None = None
        stop_reason: int | str | None = None
        if token in sampling.eos_token_ids:
            reason = "stop"
        elif token in sampling.stop_token_ids:
            reason = "stop"
            stop_reason = token
        text = ""
        events: abc.Sequence[Event] = ()
        detokenizer = self._detokenizer
        if detokenizer and (reason is None or sampling.include_stop_str_in_output):
            may_stop = position - self.prompt_length >= sampling.min_tokens
            text, stop_string = detokenizer.push(token, may_stop)
            events = detokenizer.events
            if stop_string is not None:
                reason = "stop"
                stop_reason = stop_string
        if reason is None and position == self.last_position:
            reason = "length"
        logprobs = (token_logprobs,) if token_logprobs else ()
        prompt_logprobs = None
        if position == self.prompt_length and sampling.prompt_logprobs is not None:
            prompt_logprobs = group.prompt_logprobs
        fields = (
            group.id,
            self.choice,
            group.cached_tokens,
            (token,),
            text,
            logprobs,
            prompt_logprobs,
            reason,
            stop_reason,
            events,
            detokenizer.reasoning_tokens if detokenizer else 0,
        )
        update = tuple.__new__(Update, fields + _UPDATE_DEFAULTS)  # This takes half the time of Update(...).
        return update if reason is None else self.flushed(update)

    def flushed(self, last: Update) -> Update:
        """Adds what the detokeniser has held back to the sequence's last update."""
        if not (detokenizer := self._detokenizer):
            return last
        text = last.text + detokenizer.flush()
        events = (*last.events, *detokenizer.events)
        return last._replace(text=text, events=events, reasoning_tokens=detokenizer.reasoning_tokens)
