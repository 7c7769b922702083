"""Reads and writes this worker's cached pages from the event loop, by way of the engine's thread."""

import asyncio
import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar

from jax_engine.api.instance import ModelInstance
from jax_engine.core.cache.prompt_pages import PromptPages, Reservations
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.request.types import Request
from jax_engine.media.processors.processor import Processor
from jax_engine.serve.errors import EngineUnavailableError, PeerMismatchError

if TYPE_CHECKING:
    from jax_engine.runner.page_copy import PageCopier

T = TypeVar("T")

# The engine takes commands only between steps, so it is given many chunks at once. They take device memory beside the
# pool: up to this much for each read, and for all of a cache group's writes together, unless one chunk is larger.
_BATCH_BYTES = 128 * 2**20
_READS_AT_ONCE = 4


def _processor_identity(processor: Processor | None) -> dict[str, str]:
    if processor is None:
        return {"the image processor's settings": "none"}
    settings = hashlib.sha256(repr(sorted(vars(processor).items())).encode()).hexdigest()[:16]
    return {"the image processor's settings": settings, "the version of Pillow": version("pillow")}


class GroupStore:
    """One cache group's pages as bytes. One copy and one message hold a chunk of at most `pages_per_copy` pages."""

    def __init__(self, group: str, copier: "PageCopier", run_on_engine: Callable[..., asyncio.Future[Any]]) -> None:
        self._group = group
        self._copier = copier
        self._run_on_engine = run_on_engine
        self.page_bytes = copier.page_bytes
        self.pages_per_copy = copier.pages_per_copy
        batch_chunks = max(_BATCH_BYTES // (self.pages_per_copy * self.page_bytes), 1)
        self._batch_pages = batch_chunks * self.pages_per_copy
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._writes = asyncio.Semaphore(batch_chunks)

    async def read(self, prompt: PromptPages, first: int) -> list[bytes]:
        """The next few chunks from page `first` on, or none if that page is not cached."""

        def launch() -> list[tuple[Any, int]]:
            pages = prompt.find(self._group, range(first, min(first + self._batch_pages, prompt.count)))
            chunks = (pages[start : start + self.pages_per_copy] for start in range(0, len(pages), self.pages_per_copy))
            return [(self._copier.read(chunk), len(chunk)) for chunk in chunks]

        async with self._reads:
            launched = await self._run_on_engine(launch)
            return await asyncio.to_thread(lambda: [self._copier.to_bytes(*chunk) for chunk in launched])

    async def write(
        self, prompt: PromptPages, first: int, chunk: bytes, check: Callable[[], None]
    ) -> asyncio.Future[None]:
        """Returns once the chunk is in the engine's queue, with a future for the write, which `check` may refuse."""
        await self._writes.acquire()
        indices = range(first, first + len(chunk) // self.page_bytes)

        def fill() -> None:
            check()
            prompt.fill(self._group, indices, partial(self._copier.write, data=chunk))

        written = self._run_on_engine(fill)
        written.add_done_callback(lambda _: self._writes.release())
        return written


class PageStore:
    """This worker's prefix cache, with a `GroupStore` for each of its cache groups."""

    def __init__(self, instance: ModelInstance) -> None:
        """It compiles the copies, so make it before the server is ready."""
        from jax_engine.runner.page_copy import PageCopier  # It imports JAX, which the server does only later.

        self._instance = instance
        self._cache = instance.engine.loop.cache
        self.page_size = instance.limits.block_size
        self.image_limits = instance.limits.images
        self.reservations = Reservations(instance.engine.loop.scheduler)
        self.groups: dict[str, GroupStore] = {
            group.name: GroupStore(group.name, PageCopier(instance.runner, group.name), self.run_on_engine)
            for group in self._cache.groups
        }
        self.largest_chunk_bytes = max(store.pages_per_copy * store.page_bytes for store in self.groups.values())
        # All but the request that decides a page's bytes or an image's features. The model's name does not matter.
        self.model: dict[str, str] = {}
        self.identify()

    def identify(self) -> None:
        """Sets `model`. When the weights or the pool change, it must run before the engine does anything else."""
        from jax_engine.runner.page_identity import page_identity

        instance = self._instance
        self.model = {"the readiness of the engine": secrets.token_hex(8)}  # It is equal to no other worker's.
        if instance.engine.refusal:
            return
        self.model = {
            "the version of jax-engine": version("jax-engine"),
            "dtype": instance.config.dtype,
            "kv_cache_dtype": instance.config.cache_quantization,
            "quantization": str(instance.config.quantization),
            **_processor_identity(instance.images.processor),
            **page_identity(instance.runner),
        }

    def check_unchanged(self, model: Mapping[str, str]) -> None:
        if self.model != model:
            raise PeerMismatchError("its weights have changed, or it has slept, since the hand-over began")

    def run_on_engine(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Runs `work` on the engine's thread, between two steps."""
        try:
            return asyncio.wrap_future(self._instance.engine.call(partial(work, *arguments)))
        except EngineStoppedError as error:
            raise EngineUnavailableError from error

    async def pages_of(self, requests: Sequence[Request]) -> list[PromptPages]:
        return await asyncio.to_thread(lambda: [PromptPages(request, self._cache) for request in requests])

    def post_to_engine(self, work: Callable[..., object], *arguments: Any) -> None:
        """As `run_on_engine`, with no result. It is skipped if the engine has stopped, when the pool is of no use."""
        with suppress(EngineStoppedError):
            self._instance.engine.call(partial(work, *arguments))

    def flush(self, tenant: str) -> None:
        self._instance.engine.flush_cache(tenant)
