"""What a call does for its `kv_transfer_params`, before it is submitted and after it has ended."""

import asyncio
import time
from collections.abc import Mapping

from jax_engine.core.cache.prompt_pages import PromptPages
from jax_engine.serve.call import Call
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.handover.holds import Hold, Holds
from jax_engine.serve.handover.image_holds import PIECE_BYTES, ImageHolds
from jax_engine.serve.handover.image_pulls import ImagePulls
from jax_engine.serve.handover.page_store import PageStore
from jax_engine.serve.handover.params import KVTransferParams, RemoteHold
from jax_engine.serve.handover.peers import Peers
from jax_engine.serve.handover.pulls import Pulls
from jax_engine.serve.metrics import Metrics


class Handover:
    """The state that all of a worker's transfers share. Any worker can do both prefill and decode."""

    def __init__(self, store: PageStore, config: ServerConfig, metrics: Metrics) -> None:
        self.store = store
        self.metrics = metrics
        self.is_changing = False  # whether the weights or the pool are about to change, or are changing
        self.holds = Holds(store, config.kv_transfer_timeout, config.max_num_queued_reqs)
        self.peers = Peers(config, max(store.largest_chunk_bytes, PIECE_BYTES))
        self.pulls = Pulls(store, self.peers, metrics, config.kv_transfer_timeout)
        tenant_bytes = (config.max_queued_mib << 20) // len(config.api_key or [""])
        self.image_holds = ImageHolds(store, config.kv_transfer_timeout, tenant_bytes)
        self.image_pulls = ImagePulls(store, self.peers, metrics, config.kv_transfer_timeout)
        metrics.held_pages.set_function(lambda: self.holds.pages)
        metrics.held_image_bytes.set_function(lambda: sum(list(self.image_holds.bytes.values())))

    @property
    def settled_model(self) -> Mapping[str, str] | None:
        """The model on which a request that is submitted now will run, if that is known."""
        return None if self.is_changing else self.store.model

    @property
    def awaits_pull(self) -> bool:
        return bool(self.holds.pages) or self.image_holds.awaits_pull


class KVTransfer:
    """One call's transfer: it pulls the prompts' pages from a peer, holds them for one, or both."""

    def __init__(self, handover: Handover, call: Call, params: KVTransferParams) -> None:
        self._handover = handover
        self._call = call
        self._params = params
        self._unreleased = params.source  # until the prefill worker has been told to let its pages go
        self._prompts: list[PromptPages] = []
        self._hold: Hold | None = None

    async def begin(self) -> None:
        """Runs once the call's requests are validated, and before they are submitted."""
        call = self._call
        store = self._handover.store
        holds = self._handover.holds
        self._prompts = await store.pages_of(call.requests)
        if self._params.source and not call.aborted:
            pulling = asyncio.create_task(self._pull(self._params.source))
            call.on_abort = pulling.cancel
            await asyncio.wait([pulling])
            if not pulling.cancelled():
                pulling.result()
        self._release_remote()
        if self._params.hold and not call.aborted:
            self._hold = Hold(call.tenant, call.label, self._prompts, store.model)
            holds.add(self._hold)
            call.kv_transfer_params = RemoteHold(holds.engine_id, self._hold.handle).kv_params()

    def end(self) -> None:
        """Runs after the rest of the call has been aborted, so the engine will cache no more of its pages."""
        call = self._call
        store = self._handover.store
        holds = self._handover.holds
        hold = self._hold
        self._release_remote()
        store.post_to_engine(store.reservations.forget, self._prompts)
        if hold and hold in holds and call.is_answered:
            holds.keep(hold)
            return
        if hold:
            holds.release(call.tenant, hold.handle)
        for prompt in self._prompts:
            store.post_to_engine(prompt.release)
        if call.failed and self._params.source:  # The peer's pages may hold the values that were not finite.
            store.flush(call.tenant)

    async def _pull(self, source: RemoteHold) -> None:
        call = self._call
        metrics = self._handover.metrics
        start = time.monotonic()
        if any(request.sampling.prompt_logprobs is not None for request in call.requests):
            return metrics.record_fallback(call.tenant, "prompt_logprobs")
        metrics.pulling += call.queued_sequences
        try:
            if fallback := await self._handover.pulls.pull(call.tenant, source, self._prompts):
                metrics.record_fallback(call.tenant, fallback)
        finally:
            metrics.pulling -= call.queued_sequences
            call.seconds_pulling = time.monotonic() - start

    def _release_remote(self) -> None:
        if source := self._unreleased:
            self._unreleased = None
            self._handover.peers.release(self._call.tenant, source)
