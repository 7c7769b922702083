"""The decode worker's side: it pulls a prompt's pages into the prefix cache before the request is submitted.

If anything goes wrong, the request just finds fewer pages there, and computes the rest.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import grpc

from jax_engine.core.cache.prompt_pages import NoRoomError, PromptPages
from jax_engine.serve.errors import PeerMismatchError
from jax_engine.serve.generated import handover_pb2 as pb
from jax_engine.serve.handover.page_store import PageStore
from jax_engine.serve.handover.params import RemoteHold
from jax_engine.serve.handover.peers import Peer, Peers
from jax_engine.serve.metrics import FallbackReason, Metrics, PullFailure

_PULLS_AT_ONCE = 4  # for each tenant and peer
_SECONDS_BETWEEN_POLLS = 0.05
REFUSALS: dict[grpc.StatusCode, PullFailure] = {
    grpc.StatusCode.NOT_FOUND: "unknown_handle",
    grpc.StatusCode.FAILED_PRECONDITION: "mismatch",
}


class Pulls:
    """Runs a worker's pulls, each once the pool has room for its pages."""

    def __init__(self, store: PageStore, peers: Peers, metrics: Metrics, timeout: float) -> None:
        self._store = store
        self._peers = peers
        self._metrics = metrics
        self._timeout = timeout
        self._semaphores: dict[tuple[str, Peer], asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _PULLS_AT_ONCE)
        )

    async def pull(self, tenant: str, source: RemoteHold, prompts: list[PromptPages]) -> FallbackReason | None:
        """Returns why the worker must compute some of the prompts itself, if it must."""
        if (peer := await self._peers.find(source.engine_id)) is None:
            return "unknown_peer"
        request = partial(pb.PullRequest, handle=source.handle, tenant=tenant, model=self._store.model)
        try:
            async with asyncio.timeout(self._timeout), self._semaphores[tenant, peer]:
                while (missing := await self._store.run_on_engine(self._store.reservations.expect, prompts)) is None:
                    await asyncio.sleep(_SECONDS_BETWEEN_POLLS)
                for prompt, rest in zip(prompts, missing, strict=True):
                    if rest and (fallback := await self._pull_prompt(peer, request, prompt, rest)):
                        return fallback
        except grpc.aio.AioRpcError as error:
            peer.log_error(error)
            return REFUSALS.get(error.code(), "peer_failed")
        except NoRoomError:
            return "no_room"
        except PeerMismatchError:
            return "mismatch"
        except TimeoutError:
            return "timeout"
        return None

    async def _pull_prompt(
        self, peer: Peer, make_request: Callable[..., pb.PullRequest], prompt: PromptPages, missing: dict[str, range]
    ) -> FallbackReason | None:
        """The full group comes last. It is the largest, and of no use if another group's pages do not come."""
        start = time.monotonic()
        for group, indices in reversed(missing.items()):
            request = make_request(prompt_hash=prompt.hash, group=group, first_page=indices.start)
            if fallback := await self._receive(peer, request, prompt, start):
                return fallback
        return "no_room" if await self._store.run_on_engine(prompt.claim) else None

    async def _receive(
        self, peer: Peer, request: pb.PullRequest, prompt: PromptPages, start: float
    ) -> FallbackReason | None:
        """Pulls one group's pages. `start` is when the prompt's pull began."""
        store = self._store.groups[request.group]
        next_page = request.first_page
        check = partial(self._store.check_unchanged, dict(request.model))
        writes = []
        stream = peer.pull(request)
        try:
            async for response in stream:
                pages, odd_bytes = divmod(len(chunk := response.pages), store.page_bytes)
                if odd_bytes or not 0 < pages <= min(store.pages_per_copy, prompt.count - next_page):
                    return "peer_failed"
                writes.append(await store.write(prompt, next_page, chunk, check))
                next_page += pages
            await asyncio.gather(*writes)
        finally:
            stream.cancel()
            asyncio.gather(*writes, return_exceptions=True)  # Or asyncio would log the errors that nobody awaited.
            tokens = (next_page - request.first_page) * self._store.page_size if request.group == "full" else 0
            self._metrics.record_pull(request.tenant, tokens, time.monotonic() - start)
        return "evicted" if next_page < prompt.count else None
