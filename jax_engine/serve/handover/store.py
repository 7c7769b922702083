"""This worker's cached pages, as the event loop reaches them."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

from jax_engine.api.instance import ModelInstance
from jax_engine.core.cache.prompt_pages import PromptPages, Reservations
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.request.types import Request
from jax_engine.serve.errors import EngineUnavailableError

T = TypeVar("T")

# The engine takes commands only between steps, so it is given many chunks at once. They take device memory beside the
# pool: up to this much for each read, and for all the writes together.
_WINDOW_BYTES = 128 * 2**20
_READS_AT_ONCE = 4


class Store:
    def __init__(self, instance: ModelInstance) -> None:
        """It compiles the copies, so make it before the server is ready."""
        from jax_engine.runner.page_copy import PageCopier  # Like the runner, they must not import JAX early.
        from jax_engine.runner.page_identity import page_identity

        self._instance, self._copier = instance, PageCopier(instance.runner)
        scheduler, self.page_size = instance.engine.loop.scheduler, instance.limits.block_size
        self._pool, self.arrivals = scheduler.pool, Reservations(scheduler, instance.limits.pages)
        self.page_bytes, self.chunk_pages = self._copier.page_bytes, self._copier.chunk_pages
        window = max(_WINDOW_BYTES // (self.chunk_pages * self.page_bytes), 1)
        self._window_pages = window * self.chunk_pages
        self._reads, self._writes = asyncio.Semaphore(_READS_AT_ONCE), asyncio.Semaphore(window)
        self._model = {
            "the version of jax-engine": version("jax-engine"),
            "dtype": instance.config.dtype,
            "quantization": str(instance.config.quantization),
            **page_identity(instance.runner),
        }

    @property
    def model(self) -> dict[str, str]:
        """All that decides a page's bytes, besides the prompt. A model's name or folder does not."""
        return self._model | {"weight_version": str(self._instance.weight_version)}

    def on_engine(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        try:
            return asyncio.wrap_future(self._instance.engine.call(partial(work, *arguments)))
        except EngineStoppedError as error:
            raise EngineUnavailableError from error

    async def pages_of(self, requests: Sequence[Request]) -> list[PromptPages]:
        return await asyncio.to_thread(lambda: [PromptPages(each, self.page_size, self._pool) for each in requests])

    def tell_engine(self, work: Callable[..., object], *arguments: Any) -> None:
        """For work on the pool, which is of no account once the engine has stopped."""
        with suppress(EngineStoppedError):
            self._instance.engine.call(partial(work, *arguments))

    def flush(self, tenant: str) -> None:
        self._instance.engine.flush_cache(tenant)

    async def read(self, prompt: PromptPages, first: int) -> list[bytes]:
        """Some chunks from this page on, or none if it is not cached."""

        def launch() -> list[tuple[Any, int]]:
            pages = prompt.find(first, first + self._window_pages)
            chunks = (pages[at : at + self.chunk_pages] for at in range(0, len(pages), self.chunk_pages))
            return [(self._copier.read(chunk), len(chunk)) for chunk in chunks]

        async with self._reads:
            launched = await self.on_engine(launch)
            return await asyncio.to_thread(lambda: [self._copier.to_bytes(*chunk) for chunk in launched])

    async def write(self, prompt: PromptPages, first: int, chunk: bytes) -> asyncio.Future[None]:
        """Returns once the chunk is in the engine's queue."""
        await self._writes.acquire()
        end, write = first + len(chunk) // self.page_bytes, partial(self._copier.write, data=chunk)
        written = self.on_engine(prompt.fill, first, end, write)
        written.add_done_callback(lambda _: self._writes.release())
        return written
