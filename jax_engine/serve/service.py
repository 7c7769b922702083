"""The engine's asynchronous front end, which admits the calls of many tenants. Transports only translate for it."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import numpy as np

from jax_engine.api.instance import ModelInstance
from jax_engine.core import checks
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.serve.access_log import log_request
from jax_engine.serve.call import Call
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.cost import MAX_IMAGES_BYTES, pending_bytes, prompt_bytes
from jax_engine.serve.errors import AbortedError, EngineUnavailableError, UnavailableError, UnknownModelError
from jax_engine.serve.handover.image_transfer import EncodingCall, check_encodable, without_pulled_features
from jax_engine.serve.handover.params import KVTransferParams, read_transfer_params
from jax_engine.serve.handover.transfer import Handover, KVTransfer
from jax_engine.serve.images import CallImages, ImageFields
from jax_engine.serve.keys import AdminKeys, ApiKeys
from jax_engine.serve.metrics import Metrics
from jax_engine.serve.preprocessor import Preprocessor, RawPoolingRequest, RawRequest
from jax_engine.serve.quota import Quota, Ticket
from jax_engine.serve.workers import WorkerThreads, WorkKind

T = TypeVar("T")

SMALL_BODY_BYTES = 2**16
_FEW_PROMPTS = 16
_FETCHES_AT_ONCE = 8  # per tenant
_REMEMBERED_ABORTS = 2**14  # per tenant


def _work_kind(raw_requests: Sequence[RawRequest], images: CallImages) -> WorkKind | None:
    """The queue in which to preprocess these, if the size of the body does not tell how much work they are."""
    first = raw_requests[0]
    if images.pending:
        return "image"
    if first.params.structured_outputs:
        return "grammar"
    prompts = len(first.prompts if isinstance(first, RawPoolingRequest) else raw_requests)
    return "large" if first.params.bad_words or prompts > _FEW_PROMPTS else None


class Service:
    """Admits, submits and aborts calls. All of it runs on the event loop, except the work passed to `off_loop`."""

    def __init__(self, config: ServerConfig, model: str) -> None:
        self.config = config
        self.model_names = config.served_model_name or (model,)
        self.keys = ApiKeys(config.api_key or ())
        self.admin_keys = AdminKeys(config.admin_key)
        self.metrics = Metrics(self.model_names[0], by_tenant=config.metrics_port is None)
        self.handover: Handover | None = None  # The server sets it if there is a kv_transfer_secret.
        self.state = "starting"  # then "ready", and at last "stopping" or "broken"
        self.paused: str | None = None  # what a ready server is while it takes no requests, such as "asleep"
        self.on_pause: list[Callable[[], Awaitable[None]]] = []  # Each is called when `paused` has been set.
        self.broken = asyncio.Event()
        self._loaded: tuple[ModelInstance, Preprocessor] | None = None
        self._loop = asyncio.get_running_loop()
        self._calls: dict[tuple[str, str], set[Call]] = {}  # by tenant and label
        # An abort may overtake a request that is still being read, so each tenant's latest aborts are remembered:
        # the time of each, by the hash of its label.
        self._aborts: dict[str, OrderedDict[int, int]] = defaultdict(OrderedDict)
        self._receivers: dict[int, Call] = {}  # by the engine's id
        tenants = len(self.keys.tenants)
        max_queued = config.max_num_queued_reqs
        mebibytes = config.max_queued_mib
        self._queued = Quota(max_queued, tenants, f"the server has {max_queued} requests running or waiting")
        self._memory = Quota(mebibytes << 20, tenants, f"the server's requests hold {mebibytes} MiB of memory")
        self._workers = WorkerThreads(engine_is_busy=lambda: bool(self._receivers))
        self._fetches: dict[str, asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, _FETCHES_AT_ONCE))

    def start(self, instance: ModelInstance) -> None:
        self._loaded = (instance, Preprocessor(instance, self.config.chat_settings, self.model_names))
        self.state = "ready"
        self.metrics.watch(instance)
        instance.engine.on_failure = partial(self._post_updates, [])  # An idle engine fails with no update to show it.

    @property
    def instance(self) -> ModelInstance:
        return self._require_loaded()[0]

    @property
    def preprocessor(self) -> Preprocessor:
        return self._require_loaded()[1]

    @property
    def status(self) -> str:
        """The state, or what keeps a ready server from taking requests."""
        return self.paused if self.paused and self.state == "ready" else self.state

    def check_model(self, name: str | None) -> None:
        self.preprocessor.adapter(name)

    def check_adapter(self, lora_name: str) -> None:
        if not self.instance.adapters.get(lora_name):
            raise UnknownModelError(f"no adapter named {checks.shown(lora_name)} is loaded", "lora_name")

    def check_started(self) -> None:
        if self.state != "ready":
            raise UnavailableError(f"the server is {self.state}")

    def check_ready(self) -> None:
        if self.status != "ready":
            raise UnavailableError(f"the server is {self.status}")

    async def pause(self, reason: str | None) -> None:
        """Refuses new requests for this reason, or takes them again if it is None."""
        self.paused = reason
        for listener in self.on_pause:
            await listener()

    def ticket(self, tenant: str) -> Ticket:
        return Ticket(tenant, self._memory)

    def check_room(self, tenant: str) -> None:
        self._queued.check(tenant)

    async def off_loop(self, ticket: Ticket, work: Callable[[], T], kind: WorkKind | None = None) -> T:
        """Runs work whose time depends on the caller's input on a worker thread. It counts as one queued request."""
        kind = kind or ("small" if ticket.body_bytes <= SMALL_BODY_BYTES else "large")
        self._queued.add(ticket.tenant, 1)
        ticket.is_off_loop = True
        try:
            return await self._workers.run(ticket.tenant, kind, work)
        finally:
            ticket.is_off_loop = False
            self._queued.add(ticket.tenant, -1)

    async def with_images(
        self, ticket: Ticket, find_images: Callable[[], ImageFields], work: Callable[[], T]
    ) -> tuple[T, CallImages]:
        """Opens the images that `find_images` returns, and then runs `work`. Both functions run off the event loop."""

        def finish(images: CallImages) -> T:
            images.open()
            return work()

        def begin() -> tuple[CallImages, list[T]]:
            images = CallImages(self.instance.images, find_images(), transfers=self.handover is not None)
            return images, [] if images.must_wait else [finish(images)]

        images, results = await self.off_loop(ticket, begin)
        if results:
            return results[0], images
        self._queued.add(ticket.tenant, 1)
        try:
            await images.fetch(self._fetches[ticket.tenant], ticket.reserve)
            if images.holds and self.handover:
                images.take_pulled(*await self.handover.image_pulls.pull(ticket.tenant, images.holds, ticket.reserve))
        finally:
            self._queued.add(ticket.tenant, -1)
        return await self.off_loop(ticket, partial(finish, images), "image"), images

    @asynccontextmanager
    async def call(
        self,
        ticket: Ticket,
        label: str,
        translate: Callable[[], Sequence[RawRequest]],
        find_images: Callable[[], ImageFields] = ImageFields,
        is_streamed: bool = False,
    ) -> AsyncIterator[Call]:
        """Validates and submits the raw requests that `translate` returns. Leaving the block aborts unfinished ones.

        `find_images` and then `translate` run off the event loop.
        """
        self.check_ready()
        tenant = ticket.tenant
        ticket.request_id = label or ticket.request_id
        call = Call(self.instance.engine, ticket, label)
        transfer = None
        self.check_room(tenant)
        call.aborted = self._aborts[tenant].get(hash(label), 0) > ticket.arrival
        self._calls.setdefault((tenant, label), set()).add(call)
        try:
            model = self.handover and self.handover.settled_model
            translated, images = await self.with_images(ticket, find_images, partial(self._translate, translate))
            raw_requests, transfer_params = translated
            if self.handover and transfer_params:
                transfer = KVTransfer(self.handover, call, transfer_params)
            call.requests = await self._preprocess(ticket, call, raw_requests, images, transfer is not None)
            call.first_raw_request = raw_requests[0]
            self.check_room(tenant)  # Calls that were preprocessed meanwhile may have filled the queue.
            prompts_size = sum(prompt_bytes(request.sampling, len(request.prompt)) for request in call.requests)
            constraints_size = sum(factory.bytes for factory in call.requests[0].constraints)  # They are shared.
            ticket.reserve(prompts_size + constraints_size)
            call.queued_sequences = sum(request.sampling.n for request in call.requests)
            self._queued.add(tenant, call.queued_sequences)
            if transfer:
                await transfer.begin()
            if images.pulled_crops and not (self.handover and model and model is self.handover.settled_model):
                call.requests = list(map(without_pulled_features, call.requests))
            self._submit(call, is_streamed)
            if self.config.enable_log_requests:
                log_request(ticket.request_id, call)
            yield call
        finally:
            call.abort()
            if transfer:
                transfer.end()
            self._queued.add(tenant, -call.queued_sequences)
            for id in call.ids:
                self._receivers.pop(id, None)
            self._calls[tenant, label].remove(call)
            if not self._calls[tenant, label]:
                del self._calls[tenant, label]

    def pooled(self, answers: Sequence[Sequence[Update]]) -> list[np.ndarray]:
        """Each request's pooled states. No reply can say that only some were computed, so an abort is an error."""
        states = [answer.pooled for (answer,) in answers if answer.pooled is not None]
        if len(states) < len(answers):
            self.check_ready()
            raise AbortedError("the request was aborted")
        return states

    def abort(self, tenant: str, labels: Iterable[str]) -> None:
        """Aborts the tenant's calls with these labels. An empty one is ignored, since all unlabelled calls have it."""
        aborted = set(labels) - {""}
        recent = self._aborts[tenant]
        now = time.monotonic_ns()
        for label in aborted:
            recent[hash(label)] = now
            recent.move_to_end(hash(label))
            if len(recent) > _REMEMBERED_ABORTS:
                recent.popitem(last=False)
            for call in self._calls.get((tenant, label), ()):
                call.abort()
        if self.handover:
            self.handover.holds.abort(tenant, aborted)

    def flush_cache(self, tenant: str) -> None:
        self.instance.engine.flush_cache(tenant)
        self.instance.images.flush_cache(tenant)
        if self.handover:
            self.handover.image_holds.flush(tenant)

    async def drain(self, seconds: float) -> None:
        """Waits up to `seconds` for calls to finish and holds to be pulled, then aborts the remaining calls."""
        deadline = self._loop.time() + seconds
        while self._is_busy() and self.state != "broken" and self._loop.time() < deadline:
            await asyncio.sleep(0.05)
        self.abort_all()

    def abort_all(self) -> None:
        for calls in self._calls.values():
            for call in calls:
                call.abort()

    def _is_busy(self) -> bool:
        return bool(self._calls or (self.handover and self.handover.awaits_pull))

    def _translate(
        self, translate: Callable[[], Sequence[RawRequest]]
    ) -> tuple[Sequence[RawRequest], KVTransferParams | None]:
        raw_requests = translate()
        return raw_requests, read_transfer_params(raw_requests[0].kv_transfer_params, self.handover is not None)

    async def _preprocess(
        self, ticket: Ticket, call: Call, raw_requests: Sequence[RawRequest], images: CallImages, transfers: bool
    ) -> list[Request]:
        """The images' memory is reserved before they are decoded. Those that would take too much never are."""
        tenant = ticket.tenant
        if images.pending:
            ticket.reserve(images.file_bytes + min(pending_bytes(images.pending), MAX_IMAGES_BYTES))
        if not (self.handover and self.config.is_encoder_worker):
            preprocess = partial(self.preprocessor.requests, images=images.pending, pulled=images.pulled_crops)
            work = partial(preprocess, tenant, raw_requests, transfers)
            return await self.off_loop(ticket, work, _work_kind(raw_requests, images))
        first = raw_requests[0]
        check_encodable(first, images, transfers)
        decode = partial(self.preprocessor.images_to_encode, tenant, first, images.pending)
        encoding = EncodingCall(self.handover, call, await self.off_loop(ticket, decode, "image"))
        call.on_pooled = encoding.hold
        origin = {"priority": first.priority, "cache_salt": first.salt()}
        return [self.instance.validator.encoding_request(encoding.distinct, tenant=tenant, **origin)]

    def _require_loaded(self) -> tuple[ModelInstance, Preprocessor]:
        if self._loaded is None:
            raise UnavailableError(f"the server is {self.state}")
        return self._loaded

    def _submit(self, call: Call, is_streamed: bool) -> None:
        if self.paused:  # It fell asleep while the call was being preprocessed.
            self.check_ready()
        engine = self.instance.engine
        call.ids = engine.new_ids(len(call.requests))
        try:
            engine.submit(call.ids, call.requests, self._post_updates, is_streamed)
        except EngineStoppedError as error:
            raise EngineUnavailableError from error
        for id, request in zip(call.ids, call.requests, strict=True):
            self._receivers[id] = call
            self.metrics.record_arrival(id, request, call.seconds_pulling, call.adapter_name)
        if call.aborted:
            call.abort()

    def _post_updates(self, updates: list[Update]) -> None:
        """The engine's sink. All requests share it, so a step wakes the event loop once."""
        self._loop.call_soon_threadsafe(self._dispatch, updates)

    def _dispatch(self, updates: list[Update]) -> None:
        """Hands each update to its call, on the event loop."""
        if self.instance.engine.failure:
            self.state = "broken"
            self.broken.set()
        for update in updates:
            if call := self._receivers.get(update.request_id):
                call.receive(update)
                if update.finish_reason and call.queued_sequences > 1:
                    call.queued_sequences -= 1
                    self._queued.add(call.tenant, -1)
        self.metrics.record_updates(updates)
