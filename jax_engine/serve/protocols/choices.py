"""The base of the routes whose reply is a list of `choices`: completions, chat completions and token generation."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, TypeVar

from jax_engine.core.updates import Update
from jax_engine.serve.images import ImageFields, ImagePart
from jax_engine.serve.protocols.bodies import ChoicesFields, Json
from jax_engine.serve.protocols.handler import BatchLine, RouteHandler
from jax_engine.serve.service import Service

B = TypeVar("B", bound=ChoicesFields)

_MAX_LOGPROBS_ON_LOOP = 32


class ChoicesHandler(RouteHandler[B]):
    """A subclass defines `raw_requests` and `choice`. A stream has one chunk for each update."""

    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: B, service: Service, batch_line: BatchLine | None = None) -> None:
        super().__init__(body, service, batch_line)
        self._common_fields = {"id": self.id, "created": self.created, "model": self.model}
        self._generated: dict[tuple[int, int], int] = {}  # by prompt and choice
        self._reasoning: dict[tuple[int, int], int] = {}  # the same, for the tokens of reasoning
        self._cached: dict[int, int] = {}  # by prompt
        self._repeats_prompt = body.return_token_ids

    @abstractmethod
    def choice(self, index: int, answer: Update) -> Json:
        """A whole answer as an item of `choices`."""

    def image_parts(self) -> Sequence[ImagePart]:
        return ()

    def images(self) -> ImageFields:
        return ImageFields(self.image_parts(), self.body.ec_transfer_params, returns_handles=True)

    def delta(self, index: int, update: Update) -> Json:
        """What is new in a choice, as an item of `choices`."""
        return self.choice(index, update)

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        """Its choices and their long lists are iterators, so it is never whole in memory."""
        choices = (self.choice(index, answer) for index, of_prompt in enumerate(answers) for answer in of_prompt)
        generated = sum(len(answer.token_ids) for of_prompt in answers for answer in of_prompt)
        cached = sum(of_prompt[0].cached_tokens for of_prompt in answers)
        reasoning = sum(answer.reasoning_tokens for of_prompt in answers for answer in of_prompt)
        used = self.usage(self._prompt_tokens(), generated, cached, reasoning)
        transfers = self._transfer_params()
        return {**self._common_fields, "object": self.response_object, "choices": choices, "usage": used, **transfers}

    def chunks(self, index: int, update: Update) -> Iterable[Json]:
        yield self.chunk(index, update)

    def chunk(self, index: int, update: Update) -> Json:
        chunk = {**self._common_fields, "object": self.chunk_object, "choices": [self.delta(index, update)]}
        generated = self._count(index, update)
        options = self.body.stream_options
        if options.include_usage and options.continuous_usage_stats:
            prompt_tokens = len(self.requests[index].prompt)
            chunk["usage"] = self.usage(prompt_tokens, generated, self._cached[index], update.reasoning_tokens)
        if update.finish_reason:
            chunk |= {name: params for name, params in self._transfer_params().items() if params}
        return chunk

    def usage(self, prompt: int, generated: int, cached: int, reasoning: int) -> Json:
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return usage if self.batch_line else usage | {"prompt_tokens_details": {"cached_tokens": cached}}

    def is_slow(self, index: int, update: Update) -> bool:
        positions = len(update.logprobs) + len(update.prompt_logprobs or ())
        return positions > _MAX_LOGPROBS_ON_LOOP or (self._repeats_prompt and self.is_first(index, update))

    def is_first(self, index: int, update: Update) -> bool:
        """Whether nothing of this choice has been sent yet. It stays true while its first `delta` is built."""
        return (index, update.choice) not in self._generated

    def last_chunks(self) -> Sequence[Json]:
        if not self.body.stream_options.include_usage:
            return ()
        totals = (sum(counts.values()) for counts in (self._generated, self._cached, self._reasoning))
        used = self.usage(self._prompt_tokens(), *totals)
        return [{**self._common_fields, "object": self.chunk_object, "choices": [], "usage": used}]

    def _count(self, index: int, update: Update) -> int:
        """Counts the update's tokens for `usage`, and returns its choice's total so far."""
        self._cached.setdefault(index, update.cached_tokens)
        key = index, update.choice
        self._reasoning[key] = update.reasoning_tokens
        self._generated[key] = generated = self._generated.get(key, 0) + len(update.token_ids)
        return generated

    def _prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)

    def _transfer_params(self) -> Json:
        call = self.call
        return {
            "kv_transfer_params": call and call.kv_transfer_params,
            "ec_transfer_params": call and call.ec_transfer_params,
        }
