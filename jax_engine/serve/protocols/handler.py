"""The base of the generating routes, which turn a body into raw requests and updates into a response or chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Generic, TypeVar

from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import CallFields, Json
from jax_engine.serve.service import Service

B = TypeVar("B", bound=CallFields)

_MAX_LOGPROBS_ON_LOOP = 32


class RouteHandler(ABC, Generic[B]):
    """Translates one call of a route. A subclass defines `raw_requests` and `choice`.

    The transport submits `raw_requests()` and sets `requests` to their validated versions. It then calls `response`
    once, or, for a stream, `chunk` for each update and finally `last_chunks`. `chunk` runs for every token, so it only
    builds plain dicts. An `index` is always that of a prompt in the call.
    """

    body_type: ClassVar[type[CallFields]]
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: B, service: Service) -> None:
        service.check_model(body.model)
        self.body = body
        self.service = service
        self.tokenizer = service.instance.tokenizer
        self.defaults = service.instance.sampling_defaults
        self.label = body.request_id or secrets.token_hex(16)
        self.id = self.id_prefix + self.label
        self.requests: Sequence[Request] = ()
        self._common_fields = {
            "id": self.id,
            "created": int(time.time()),
            "model": body.model or service.model_names[0],
        }
        self._generated: dict[tuple[int, int], int] = {}  # by prompt and choice
        self._reasoning: dict[tuple[int, int], int] = {}  # the same, for the tokens of reasoning
        self._cached: dict[int, int] = {}  # by prompt
        self._repeats_prompt = body.return_token_ids

    @abstractmethod
    def raw_requests(self) -> Sequence[RawRequest]:
        """One for each prompt. It runs off the event loop."""

    @abstractmethod
    def choice(self, index: int, answer: Update) -> Json:
        """A whole answer as an item of `choices`."""

    def delta(self, index: int, update: Update) -> Json:
        """What is new in a choice, as an item of `choices`."""
        return self.choice(index, update)

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        """The unstreamed reply. Its choices and their long lists are iterators, so it is never whole in memory."""
        choices = (self.choice(index, answer) for index, of_prompt in enumerate(answers) for answer in of_prompt)
        generated = sum(len(answer.token_ids) for of_prompt in answers for answer in of_prompt)
        cached = sum(of_prompt[0].cached_tokens for of_prompt in answers)
        reasoning = sum(answer.reasoning_tokens for of_prompt in answers for answer in of_prompt)
        used = self.usage(self._prompt_tokens(), generated, cached, reasoning)
        transfers = {"kv_transfer_params": None, "ec_transfer_params": None}
        return {**self._common_fields, "object": self.response_object, "choices": choices, "usage": used, **transfers}

    def chunk(self, index: int, update: Update) -> Json:
        chunk = {**self._common_fields, "object": self.chunk_object, "choices": [self.delta(index, update)]}
        generated = self._count(index, update)
        options = self.body.stream_options
        if options.include_usage and options.continuous_usage_stats:
            prompt_tokens = len(self.requests[index].prompt)
            chunk["usage"] = self.usage(prompt_tokens, generated, self._cached[index], update.reasoning_tokens)
        return chunk

    def usage(self, prompt: int, generated: int, cached: int, reasoning: int) -> Json:
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def is_slow(self, index: int, update: Update) -> bool:
        """Whether the chunk of this update takes too long to build on the event loop."""
        positions = len(update.logprobs) + len(update.prompt_logprobs or ())
        return positions > _MAX_LOGPROBS_ON_LOOP or (self._repeats_prompt and self.is_first(index, update))

    def is_first(self, index: int, update: Update) -> bool:
        """Whether nothing of this choice has been sent yet. It stays true while its first `delta` is built."""
        return (index, update.choice) not in self._generated

    def last_chunks(self) -> Iterable[Json]:
        if self.body.stream_options.include_usage:
            totals = (sum(counts.values()) for counts in (self._generated, self._cached, self._reasoning))
            used = self.usage(self._prompt_tokens(), *totals)
            yield {**self._common_fields, "object": self.chunk_object, "choices": [], "usage": used}

    def _count(self, index: int, update: Update) -> int:
        """Counts the update's tokens for `usage`, and returns its choice's total so far."""
        self._cached.setdefault(index, update.cached_tokens)
        key = index, update.choice
        self._reasoning[key] = update.reasoning_tokens
        self._generated[key] = generated = self._generated.get(key, 0) + len(update.token_ids)
        return generated

    def _prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)
