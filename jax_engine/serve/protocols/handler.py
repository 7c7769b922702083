"""The base of the model's routes, which turn a body into raw requests, and updates into a response or a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.serve.call import Call
from jax_engine.serve.images import ImageFields
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import CallFields, Json
from jax_engine.serve.protocols.refusals import Refusal, error_object
from jax_engine.serve.service import Service

B = TypeVar("B", bound=CallFields)


class BatchLine(NamedTuple):
    """What a line of a batch file has in place of chance and the clock, so that every run gives it the same row."""

    label: str  # The reply's ids are derived from it.
    clock: Mapping[str, Any]  # the template variables that tell the time


class RouteHandler(ABC, Generic[B]):
    """Translates one call of a route.

    The transport opens `images()`, submits `raw_requests()` and sets `requests` to their validated versions. It then
    calls `response` once, or streams `first_chunks`, `chunks` for each update, and `last_chunks`. It writes each chunk
    before it takes the next. `chunks` runs for every token, so it only builds plain dicts. An `index` is that of a
    prompt in the call.
    """

    path: ClassVar[str]
    other_paths: ClassVar[tuple[str, ...]] = ()  # at which other servers have the same route
    body_type: ClassVar[type[CallFields]]
    id_prefix: ClassVar[str]
    pools: ClassVar[bool] = False  # whether the route gives embeddings or scores, and does not generate
    # Whether each chunk is an event named for its type. If not, the stream's end is marked with `[DONE]`.
    names_events: ClassVar[bool] = False
    # Whether the handler keeps the answer that it streams. The answer then counts against its tenant's memory, and the
    # chunks that belong to no update are written off the event loop, since they may repeat it.
    keeps_streamed_answer: ClassVar[bool] = False
    streams_too_long_error: ClassVar[bool] = False  # whether a stream reports an over-long prompt in place of a 400

    def __init__(self, body: B, service: Service, batch_line: BatchLine | None = None) -> None:
        """The reply to a `batch_line` shows neither the time nor the cache's hits."""
        service.check_model(body.model)
        service.instance.validator.require_task(self.pools)
        self.body = body
        self.service = service
        self.batch_line = batch_line
        self.tokenizer = service.instance.tokenizer
        self.defaults = service.instance.sampling_defaults
        self.label = body.request_id or secrets.token_hex(16)
        self.id = self.id_prefix + self.label
        self.model = body.model or service.model_names[0]
        self.created = 0 if batch_line else int(time.time())
        self.requests: Sequence[Request] = ()
        self.call: Call | None = None  # A server sets it with `requests`.

    def images(self) -> ImageFields:
        """It runs off the event loop."""
        return ImageFields()

    @abstractmethod
    def raw_requests(self) -> Sequence[RawRequest]:
        """One for each prompt. It runs off the event loop."""

    @abstractmethod
    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        """The unstreamed reply, from the whole choices of each prompt. It runs off the event loop."""

    @abstractmethod
    def chunks(self, index: int, update: Update) -> Iterable[Json]:
        """What the stream sends for an update."""

    @abstractmethod
    def is_slow(self, index: int, update: Update) -> bool:
        """Whether the chunks of this update take too long to write on the event loop."""

    def first_chunks(self) -> Sequence[Json]:
        return ()

    def idle_chunks(self) -> Sequence[Json]:
        """What keeps the client waiting when the stream has been silent for a while."""
        return ()

    def last_chunks(self) -> Sequence[Json]:
        return ()

    def error_chunks(self, refused: Refusal) -> Sequence[Json]:
        """What ends a stream that failed, in place of `last_chunks`."""
        return [error_object(refused, self.path)]
