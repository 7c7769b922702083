"""The engine for asynchronous callers of many tenants. The transports only translate to and from it."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from jax_engine.api.instance import ModelInstance
from jax_engine.core import checks
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.updates import Update
from jax_engine.serve.call import Call
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.cost import prompt_bytes
from jax_engine.serve.errors import EngineUnavailableError, UnavailableError, UnknownModelError
from jax_engine.serve.handover.exchange import Exchange, Handover
from jax_engine.serve.handover.params import Transfer, read_transfer
from jax_engine.serve.keys import Keys
from jax_engine.serve.metrics import Metrics
from jax_engine.serve.preprocessor import Preprocessor, RawRequest
from jax_engine.serve.quota import Quota, Ticket
from jax_engine.serve.workers import Kind, Workers

T = TypeVar("T")

SMALL_BODY_BYTES = 2**16
_FEW_PROMPTS = 16
_REMEMBERED_ABORTS = 2**14  # of each tenant


def _kind(asks: Sequence[RawRequest]) -> Kind | None:
    """A small body can still ask for much work."""
    if asks[0].params.structured_outputs:
        return "grammar"
    return "large" if asks[0].params.bad_words or len(asks) > _FEW_PROMPTS else None


class Service:
    """Everything here runs on the event loop, except what is passed to `off_loop`."""

    def __init__(self, config: ServerConfig, model: str) -> None:
        self.config = config
        self.names = config.served_model_name or (model,)
        self.keys = Keys(config.api_key or ())
        self.metrics = Metrics(self.names[0], by_tenant=config.metrics_port is None)
        self.handover: Handover | None = None  # The server sets it, if it has a secret to share with peers.
        self.state = "starting"
        self.broken = asyncio.Event()
        self._loaded: tuple[ModelInstance, Preprocessor] | None = None
        self._loop = asyncio.get_running_loop()
        self._calls: dict[tuple[str, str], set[Call]] = {}  # by tenant and label
        # An abort may overtake a request that is still being read. So the last ones are kept, with their times.
        self._aborts: dict[str, OrderedDict[int, int]] = defaultdict(OrderedDict)  # by the hash of the label
        self._receivers: dict[int, Call] = {}  # by the engine's id
        tenants, places, mebibytes = len(self.keys.tenants), config.max_num_queued_reqs, config.max_queued_mib
        self._queued = Quota(places, tenants, f"the server has {places} requests running or waiting")
        self._memory = Quota(mebibytes << 20, tenants, f"the server's requests hold {mebibytes} MiB of memory")
        self._workers = Workers(engine_is_busy=lambda: bool(self._receivers))

    def start(self, instance: ModelInstance) -> None:
        self._loaded, self.state = (instance, Preprocessor(instance)), "ready"
        self.metrics.watch(instance)
        instance.engine.on_failure = partial(self._post, [])  # There may be no request left to tell.

    @property
    def instance(self) -> ModelInstance:
        return self._parts()[0]

    @property
    def preparer(self) -> Preprocessor:
        return self._parts()[1]

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            raise UnknownModelError(f"the model {checks.shown(name)} is not served here; use {self.names[0]!r}")

    def ticket(self, tenant: str) -> Ticket:
        return Ticket(tenant, self._memory)

    def check_room(self, tenant: str) -> None:
        self._queued.check(tenant)

    async def off_loop(self, ticket: Ticket, work: Callable[[], T], kind: Kind | None = None) -> T:
        """For work whose time grows with what a caller sent or asked for. It takes a place in the queue."""
        kind = kind or ("small" if ticket.body_bytes <= SMALL_BODY_BYTES else "large")
        self._queued.add(ticket.tenant, 1)
        ticket.is_with_workers = True
        try:
            return await self._workers.run(ticket.tenant, kind, work)
        finally:
            ticket.is_with_workers = False
            self._queued.add(ticket.tenant, -1)

    @asynccontextmanager
    async def call(
        self, ticket: Ticket, label: str, translate: Callable[[], Sequence[RawRequest]]
    ) -> AsyncIterator[Call]:
        """Runs `translate` off the event loop, and checks and submits all that it asks. Leaving aborts what is left."""
        if self.state != "ready":
            raise UnavailableError(f"the server is {self.state}")
        tenant, call, exchange = ticket.tenant, Call(self.instance.engine, ticket, label), None
        self.check_room(tenant)
        call.aborted = self._aborts[tenant].get(hash(label), 0) > ticket.arrival
        self._calls.setdefault((tenant, label), set()).add(call)
        try:
            asks, transfer = await self.off_loop(ticket, partial(self._translated, translate))
            exchange = Exchange(self.handover, call, transfer) if self.handover and transfer else None
            prepare = partial(self.preparer.requests, tenant, asks, transfers=exchange is not None)
            call.ask, call.requests = asks[0], await self.off_loop(ticket, prepare, _kind(asks))
            self.check_room(tenant)  # Those that were prepared beside it may each have brought many sequences.
            prompts = sum(prompt_bytes(request.sampling, len(request.prompt)) for request in call.requests)
            ticket.reserve(prompts + sum(factory.bytes for factory in call.requests[0].constraints))
            call.places = sum(request.sampling.n for request in call.requests)
            self._queued.add(tenant, call.places)
            if exchange:
                await exchange.begin()
            self._submit(call)
            yield call
        finally:
            call.abort()
            if exchange:
                exchange.end()
            self._queued.add(tenant, -call.places)
            for id in call.ids:
                self._receivers.pop(id, None)
            self._calls[tenant, label].remove(call)
            if not self._calls[tenant, label]:
                del self._calls[tenant, label]

    def abort(self, tenant: str, labels: Iterable[str]) -> None:
        """An empty label names no call, or it would reach those of every caller who gave none."""
        named = set(labels) - {""}
        recent, now = self._aborts[tenant], time.monotonic_ns()
        for label in named:
            recent[hash(label)] = now
            recent.move_to_end(hash(label))
            if len(recent) > _REMEMBERED_ABORTS:
                recent.popitem(last=False)
            for call in self._calls.get((tenant, label), ()):
                call.abort()
        if self.handover:
            self.handover.holds.abort(tenant, named)

    def flush_cache(self, tenant: str) -> None:
        self.instance.engine.flush_cache(tenant)

    async def drain(self, seconds: float) -> None:
        """Lets the calls run and the peers pull for this long, and aborts the calls that are left."""
        deadline = self._loop.time() + seconds
        while self._is_busy() and self.state != "broken" and self._loop.time() < deadline:
            await asyncio.sleep(0.05)
        for calls in self._calls.values():
            for call in calls:
                call.abort()

    def _is_busy(self) -> bool:
        return bool(self._calls or (self.handover and self.handover.holds.pages))

    def _translated(
        self, translate: Callable[[], Sequence[RawRequest]]
    ) -> tuple[Sequence[RawRequest], Transfer | None]:
        first, *_ = asks = translate()
        return asks, read_transfer(first.kv_transfer_params, first.ec_transfer_params, self.handover is not None)

    def _parts(self) -> tuple[ModelInstance, Preprocessor]:
        if self._loaded is None:
            raise UnavailableError(f"the server is {self.state}")
        return self._loaded

    def _submit(self, call: Call) -> None:
        engine = self.instance.engine
        call.ids = engine.new_ids(len(call.requests))
        try:
            engine.submit(call.ids, call.requests, self._post)
        except EngineStoppedError as error:
            raise EngineUnavailableError from error
        for id, request in zip(call.ids, call.requests, strict=True):
            self._receivers[id] = call
            self.metrics.arrived(id, request, call.seconds_pulling)
        if call.aborted:
            call.abort()

    def _post(self, updates: list[Update]) -> None:
        """The engine's sink. All requests share it, so a step wakes the event loop once."""
        self._loop.call_soon_threadsafe(self._sort, updates)

    def _sort(self, updates: list[Update]) -> None:
        if self.instance.engine.failure:
            self.state = "broken"
            self.broken.set()
        for update in updates:
            if call := self._receivers.get(update.request_id):
                call.receive(update)
                if update.finish_reason and call.places > 1:
                    call.places -= 1
                    self._queued.add(call.tenant, -1)
        self.metrics.updated(updates)
