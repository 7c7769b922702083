"""The decode worker's half: a prompt's pages from a peer into the prefix cache, before its request is submitted.

Whatever goes wrong, the request then finds fewer pages there and computes the rest.
"""

import asyncio
import time
from collections import defaultdict
from functools import partial

import grpc

from jax_engine.core.cache.prompt_pages import NoRoomError, PromptPages
from jax_engine.serve.generated import handover_pb2 as pb
from jax_engine.serve.handover.params import Source
from jax_engine.serve.handover.peers import Peer, Peers
from jax_engine.serve.handover.store import Store
from jax_engine.serve.metrics import Fallback, Metrics

_PULLS_AT_ONCE = 4  # of one tenant from one peer
_SECONDS_BETWEEN_LOOKS = 0.05
_REFUSALS: dict[grpc.StatusCode, Fallback] = {
    grpc.StatusCode.NOT_FOUND: "unknown_handle",
    grpc.StatusCode.FAILED_PRECONDITION: "mismatch",
}


class Pulls:
    def __init__(self, store: Store, peers: Peers, metrics: Metrics, seconds: float) -> None:
        self._store, self._peers, self._metrics, self._seconds = store, peers, metrics, seconds
        self._turns: dict[tuple[str, Peer], asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, _PULLS_AT_ONCE))

    async def pull(self, tenant: str, source: Source, prompts: list[PromptPages]) -> Fallback | None:
        """Returns why the worker must compute some of the prompts itself, if it must."""
        if (peer := await self._peers.find(source.engine_id)) is None:
            return "unknown_peer"
        request = partial(pb.PullRequest, handle=source.handle, tenant=tenant, model=self._store.model)
        try:
            async with asyncio.timeout(self._seconds), self._turns[tenant, peer]:
                while (cached := await self._store.on_engine(self._store.arrivals.expect, prompts)) is None:
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                for prompt, first in zip(prompts, cached, strict=True):
                    rest = request(prompt_hash=prompt.hash, first_page=first)
                    if first < prompt.count and (fallback := await self._receive(peer, rest, prompt)):
                        return fallback
        except grpc.aio.AioRpcError as error:
            peer.tell(error)
            return _REFUSALS.get(error.code(), "peer_failed")
        except NoRoomError:
            return "no_room"
        except TimeoutError:
            return "timeout"
        return None

    async def _receive(self, peer: Peer, request: pb.PullRequest, prompt: PromptPages) -> Fallback | None:
        store, began, at, writes = self._store, time.monotonic(), request.first_page, []
        stream = peer.pull(request)
        try:
            async for response in stream:
                pages, odd_bytes = divmod(len(chunk := response.pages), store.page_bytes)
                if odd_bytes or not 0 < pages <= min(store.chunk_pages, prompt.count - at):
                    return "peer_failed"
                writes.append(await store.write(prompt, at, chunk))
                at += pages
            await asyncio.gather(*writes)
            cached = len(await store.on_engine(prompt.claim))
        finally:
            stream.cancel()
            asyncio.gather(*writes, return_exceptions=True)  # Those that were not awaited may fail unheard.
            self._metrics.pulled(request.tenant, (at - request.first_page) * store.page_size, time.monotonic() - began)
        return "evicted" if at < prompt.count else "no_room" if cached < prompt.count else None
