"""A call's part in a hand-over, from before it is submitted until it has ended."""

import asyncio
import time

from jax_engine.core.cache.prompt_pages import PromptPages
from jax_engine.serve.call import Call
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.handover.holds import Hold, Holds
from jax_engine.serve.handover.params import Source, Transfer
from jax_engine.serve.handover.peers import Peers
from jax_engine.serve.handover.pulls import Pulls
from jax_engine.serve.handover.store import Store
from jax_engine.serve.metrics import Metrics


class Handover:
    """What a worker's calls share. Any worker can play either part."""

    def __init__(self, store: Store, config: ServerConfig, metrics: Metrics) -> None:
        self.store, self.metrics = store, metrics
        self.holds = Holds(store, config.kv_transfer_timeout, config.max_num_queued_reqs)
        self.peers = Peers(config, store.chunk_pages * store.page_bytes)
        self.pulls = Pulls(store, self.peers, metrics, config.kv_transfer_timeout)
        metrics.held_pages.set_function(lambda: self.holds.pages)


class Exchange:
    def __init__(self, handover: Handover, call: Call, transfer: Transfer) -> None:
        self._handover, self._call, self._transfer = handover, call, transfer
        self._unreleased = transfer.source
        self._prompts: list[PromptPages] = []
        self._hold: Hold | None = None

    async def begin(self) -> None:
        """The call has its requests, which are submitted next."""
        call, store, holds = self._call, self._handover.store, self._handover.holds
        self._prompts = await store.pages_of(call.requests)
        if self._transfer.source and not call.aborted:
            pulling = asyncio.create_task(self._pull(self._transfer.source))
            call.on_abort = pulling.cancel
            await asyncio.wait([pulling])
            if not pulling.cancelled():
                pulling.result()
        self._release()
        if self._transfer.hold and not call.aborted:
            self._hold = Hold(call.tenant, call.label, self._prompts, store.model)
            holds.add(self._hold)
            call.kv_transfer_params = Source(holds.engine_id, self._hold.handle).params()

    def end(self) -> None:
        """The engine has been told to abort whatever is left of the call, so it will cache no more of its pages."""
        call, store, holds, hold = self._call, self._handover.store, self._handover.holds, self._hold
        self._release()
        store.tell_engine(store.arrivals.forget, self._prompts)
        if hold and hold in holds and call.is_answered:
            holds.keep(hold)
            return
        if hold:
            holds.release(call.tenant, hold.handle)
        for prompt in self._prompts:
            store.tell_engine(prompt.let_go)
        if call.failed and self._transfer.source:  # The peer's pages may be what was not finite.
            store.flush(call.tenant)

    async def _pull(self, source: Source) -> None:
        call, metrics, began = self._call, self._handover.metrics, time.monotonic()
        if any(request.sampling.prompt_logprobs is not None for request in call.requests):
            return metrics.fell_back(call.tenant, "prompt_logprobs")
        metrics.pulling += call.places
        try:
            if fallback := await self._handover.pulls.pull(call.tenant, source, self._prompts):
                metrics.fell_back(call.tenant, fallback)
        finally:
            metrics.pulling -= call.places
            call.seconds_pulling = time.monotonic() - began

    def _release(self) -> None:
        if source := self._unreleased:
            self._unreleased = None
            self._handover.peers.release(self._call.tenant, source)
