"""Runs the Python API's calls: it submits their requests, receives the engine's updates, and aborts on interruption."""

import asyncio
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from queue import SimpleQueue
from typing import Generic, Self, TypeVar

from tqdm.auto import tqdm

from jax_engine.api.instance import ModelInstance
from jax_engine.api.outputs import CompletionOutput, OutputBuilder, RequestMetrics, RequestOutput
from jax_engine.api.prompts import PromptRequest
from jax_engine.core.engine import Engine, Sink
from jax_engine.core.request.types import Request
from jax_engine.core.updates import ChoiceCollector, Update

T = TypeVar("T")


class _Mailbox(Generic[T]):
    """A queue from the engine's thread to one reader, who may block or await. It belongs to no event loop."""

    def __init__(self) -> None:
        self._items: SimpleQueue[T] = SimpleQueue()
        self._wake: Callable[[], object] | None = None

    def put(self, item: T) -> None:
        self._items.put(item)
        if wake := self._wake:
            wake()

    def get(self) -> T:
        return self._items.get()

    async def aget(self) -> T:
        arrived = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        try:
            while self._items.empty():
                await arrived.wait()
                arrived.clear()
        finally:
            self._wake = None
        return self._items.get()


class _PendingCall:
    """The engine's sink for one call of `generate`. It wakes the caller only when a whole request has finished."""

    def __init__(self, instance: ModelInstance, requests: Mapping[int, PromptRequest]) -> None:
        self.finished: _Mailbox[tuple[int, int]] = _Mailbox()  # a request's id, and the version of the weights
        self._instance = instance
        self._requests = requests
        self._collectors = {id: ChoiceCollector() for id in requests}
        self._metrics = {id: RequestMetrics(time.time(), 0, 0) for id in requests}
        self._outputs: dict[int, RequestOutput] = {}

    def __call__(self, updates: list[Update]) -> None:
        now = time.time()
        for update in updates:
            id = update.request_id
            collector = self._collectors[id]
            collector.add(update)
            metrics = self._metrics[id]
            metrics.first_token_time = metrics.first_token_time or now
            if update.finish_reason and collector.num_finished == self._requests[id].request.sampling.n:
                metrics.finished_time = now
                self.finished.put((id, self._instance.weight_version))

    def build_output(self, id: int, weight_version: int) -> None:
        """Runs on the caller's thread, since decoding the tokens of logprobs is slow."""
        builder = OutputBuilder(self._requests[id], self._instance.tokenizer.token_text)
        self._outputs[id] = builder.request_output(
            self._collectors.pop(id).choices(), self._metrics[id], weight_version
        )

    def outputs(self) -> list[RequestOutput]:
        return [self._outputs[id] for id in sorted(self._outputs)]


@contextmanager
def _submitted(engine: Engine, ids: Sequence[int], requests: Sequence[Request], sink: Sink) -> Iterator[None]:
    """Submits the requests. Ctrl-C, cancellation or any error inside the block aborts them."""
    try:
        engine.submit(ids, requests, sink)
        yield
    except BaseException:
        engine.abort(ids)
        raise
    if engine.failure:
        engine.check_running()


@contextmanager
def _running(
    instance: ModelInstance, requests: Sequence[PromptRequest], use_tqdm: bool
) -> Iterator[tuple[_PendingCall, Iterator[int]]]:
    ids = instance.engine.new_ids(len(requests))
    pending = _PendingCall(instance, dict(zip(ids, requests, strict=True)))
    with _submitted(instance.engine, ids, [request for request, _ in requests], pending):
        yield pending, iter(tqdm(ids, desc="Generating", unit="prompt", disable=not use_tqdm))


def pool(instance: ModelInstance, requests: Sequence[Request], use_tqdm: bool) -> list[Update]:
    """Runs pooling requests, and returns the one update of each, in their order."""
    ids = instance.engine.new_ids(len(requests))
    batches: SimpleQueue[list[Update]] = SimpleQueue()
    finals: list[Update] = []
    progress = tqdm(total=len(ids), desc="Pooling", unit="prompt", disable=not use_tqdm)
    with progress, _submitted(instance.engine, ids, requests, batches.put):
        while len(finals) < len(ids):
            finals += (batch := batches.get())
            progress.update(len(batch))
    return sorted(finals, key=attrgetter("request_id"))


def complete(instance: ModelInstance, requests: Sequence[PromptRequest], use_tqdm: bool) -> list[RequestOutput]:
    with _running(instance, requests, use_tqdm) as (pending, progress):
        for _ in progress:
            pending.build_output(*pending.finished.get())
    return pending.outputs()


async def acomplete(instance: ModelInstance, requests: Sequence[PromptRequest], use_tqdm: bool) -> list[RequestOutput]:
    with _running(instance, requests, use_tqdm) as (pending, progress):
        for _ in progress:
            pending.build_output(*await pending.finished.aget())
    return pending.outputs()


class Stream:
    """One prompt's deltas, for `for` or `async for`. Closing it, dropping it or interrupting a read aborts."""

    def __init__(self, instance: ModelInstance, prompt_request: PromptRequest, owner: object) -> None:
        request = prompt_request.request
        engine = instance.engine
        if request.sampling.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs is not supported in a stream; use generate")
        self._owner = owner  # This keeps the `LLM` alive, which would close if it were dropped.
        self._engine = engine
        self._open_choices = request.sampling.n
        self._builder = OutputBuilder(prompt_request, instance.tokenizer.token_text)
        mailbox: _Mailbox[tuple[Update, int]] = _Mailbox()
        self._mailbox = mailbox
        ids = engine.new_ids(1)
        self._abort = weakref.finalize(self, engine.abort, ids)

        # The engine holds the sink, so a reference from it to `self` would keep a dropped stream alive.
        def sink(updates: list[Update]) -> None:
            for update in updates:
                mailbox.put((update, instance.weight_version))

        engine.submit(ids, [request], sink, is_streamed=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> CompletionOutput:
        if not self._open_choices:
            raise StopIteration
        with self._closing_if_interrupted():
            return self._delta(*self._mailbox.get())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> CompletionOutput:
        if not self._open_choices:
            raise StopAsyncIteration
        with self._closing_if_interrupted():
            return self._delta(*await self._mailbox.aget())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._open_choices = 0
        self._abort()

    async def aclose(self) -> None:
        self.close()

    @contextmanager
    def _closing_if_interrupted(self) -> Iterator[None]:
        try:
            self._engine.check_process()
            yield
        except BaseException:
            self.close()
            raise

    def _delta(self, update: Update, version: int) -> CompletionOutput:
        if update.finish_reason:
            self._open_choices = max(self._open_choices - 1, 0)  # Another thread or task may have closed it.
            if update.finish_reason == "error" and self._engine.failure:
                self._engine.check_running()
        return self._builder.completion_output(update, version)
