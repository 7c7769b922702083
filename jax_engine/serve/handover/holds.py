"""The prefill worker's side: it holds computed prompts under secret handles, and sends their pages when asked."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from jax_engine.core.cache.prompt_pages import PromptPages
from jax_engine.serve.errors import PeerMismatchError, UnknownHandleError
from jax_engine.serve.handover.page_store import PageStore


def check_same_model(own: Mapping[str, str], theirs: Mapping[str, str], own_role: str, their_role: str) -> None:
    for name, value in own.items():
        if (other := theirs.get(name)) != value:
            raise PeerMismatchError(f"the workers differ in {name}: {value} for {own_role}, {other} for {their_role}")


@dataclass
class Hold:
    """The prompts of one call, kept for a decode worker to pull."""

    tenant: str
    label: str
    prompts: Sequence[PromptPages]
    model: Mapping[str, str]
    handle: str = field(default_factory=partial(secrets.token_hex, 32))
    expiry: asyncio.TimerHandle | None = None

    @property
    def pages(self) -> int:
        return sum(prompt.count for prompt in self.prompts)


class Holds:
    """All of a worker's holds. A tenant that has too many loses its oldest."""

    def __init__(self, store: PageStore, timeout: float, max_per_tenant: int) -> None:
        self.engine_id = secrets.token_hex(16)
        self.pages = 0
        self._store = store
        self._timeout = timeout
        self._max_per_tenant = max_per_tenant
        self._holds: dict[str, dict[str, Hold]] = defaultdict(dict)  # by tenant, then by handle, oldest first

    def add(self, hold: Hold) -> None:
        tenant_holds = self._holds[hold.tenant]
        if len(tenant_holds) == self._max_per_tenant:
            self.release(hold.tenant, next(iter(tenant_holds)))
        tenant_holds[hold.handle] = hold
        self.pages += hold.pages

    def keep(self, hold: Hold) -> None:
        """Claims the pages of the prompts, which have now been computed, and starts the time until they expire."""
        for prompt in hold.prompts:
            self._store.post_to_engine(prompt.claim)
        hold.expiry = asyncio.get_running_loop().call_later(self._timeout, self.release, hold.tenant, hold.handle)

    def __contains__(self, hold: Hold) -> bool:
        return hold.handle in self._holds[hold.tenant]

    def release(self, tenant: str, handle: str) -> None:
        if hold := self._holds.get(tenant, {}).pop(handle, None):
            self.pages -= hold.pages
            if hold.expiry:
                hold.expiry.cancel()
            for prompt in hold.prompts:
                self._store.post_to_engine(prompt.release)

    def release_outdated(self) -> None:
        """Releases every tenant's holds from before the store's model was last identified."""
        for hold in [hold for holds in self._holds.values() for hold in holds.values()]:
            if hold.model is not self._store.model:
                self.release(hold.tenant, hold.handle)

    def abort(self, tenant: str, labels: Collection[str]) -> None:
        for handle in [hold.handle for hold in self._holds[tenant].values() if hold.label in labels]:
            self.release(tenant, handle)

    async def chunks(
        self, tenant: str, handle: str, prompt_hash: bytes, model: Mapping[str, str], group: str, first: int
    ) -> AsyncIterator[bytes]:
        """A prompt's pages in a group from `first` on, a few at a time. It stops early at one that has been evicted."""
        hold = self._find(tenant, handle)
        check_same_model(hold.model, model, "prefill", "decode")
        if (prompt := next((held for held in hold.prompts if held.hash == prompt_hash), None)) is None:
            raise PeerMismatchError("the handle is for another prompt or adapter")
        if (store := self._store.groups.get(group)) is None:
            raise PeerMismatchError("its model has no such cache group")
        while first < prompt.count and (chunks := await store.read(prompt, first)):
            self._store.check_unchanged(hold.model)
            for chunk in chunks:
                self._find(tenant, handle)  # It raises if the hold was released meanwhile.
                yield chunk
                first += len(chunk) // store.page_bytes

    def _find(self, tenant: str, handle: str) -> Hold:
        """Another tenant's handle gets the same error as a forged one."""
        if (hold := self._holds.get(tenant, {}).get(handle)) is None:
            raise UnknownHandleError("the handle is unknown, used, aborted or expired")
        return hold
