"""The prefill worker's half: prompts that wait under handles, and their pages on the way out."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from jax_engine.core.cache.prompt_pages import PromptPages
from jax_engine.serve.errors import MismatchError, UnknownHandleError
from jax_engine.serve.handover.store import Store


@dataclass
class Hold:
    """The prompts of one call."""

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
    def __init__(self, store: Store, seconds: float, most_a_tenant: int) -> None:
        self.engine_id = secrets.token_hex(16)
        self.pages = 0
        self._store, self._seconds, self._most = store, seconds, most_a_tenant
        self._holds: dict[str, dict[str, Hold]] = defaultdict(dict)  # by tenant, then by handle, oldest first

    def add(self, hold: Hold) -> None:
        own = self._holds[hold.tenant]
        if len(own) == self._most:
            self.release(hold.tenant, next(iter(own)))
        own[hold.handle] = hold
        self.pages += hold.pages

    def keep(self, hold: Hold) -> None:
        """Its time starts now that the prompts are computed."""
        for prompt in hold.prompts:
            self._store.tell_engine(prompt.claim)
        hold.expiry = asyncio.get_running_loop().call_later(self._seconds, self.release, hold.tenant, hold.handle)

    def __contains__(self, hold: Hold) -> bool:
        return hold.handle in self._holds[hold.tenant]

    def release(self, tenant: str, handle: str) -> None:
        if hold := self._holds.get(tenant, {}).pop(handle, None):
            self.pages -= hold.pages
            if hold.expiry:
                hold.expiry.cancel()
            for prompt in hold.prompts:
                self._store.tell_engine(prompt.let_go)

    def abort(self, tenant: str, labels: Collection[str]) -> None:
        for handle in [hold.handle for hold in self._holds[tenant].values() if hold.label in labels]:
            self.release(tenant, handle)

    async def chunks(
        self, tenant: str, handle: str, prompt_hash: bytes, model: Mapping[str, str], first: int
    ) -> AsyncIterator[bytes]:
        hold = self._find(tenant, handle)
        for name, ours in hold.model.items():
            if (theirs := model.get(name)) != ours:
                raise MismatchError(f"the workers differ in {name}: {ours} for prefill, {theirs} for decode")
        if (prompt := next((each for each in hold.prompts if each.hash == prompt_hash), None)) is None:
            raise MismatchError("the handle is for another prompt")
        while first < prompt.count and (chunks := await self._store.read(prompt, first)):
            if self._store.model != hold.model:
                raise MismatchError("its weights have changed since it computed the prompt")
            for chunk in chunks:
                self._find(tenant, handle)
                yield chunk
                first += len(chunk) // self._store.page_bytes

    def _find(self, tenant: str, handle: str) -> Hold:
        """Another tenant's handle is told from a forged one by nothing."""
        if (hold := self._holds.get(tenant, {}).get(handle)) is None:
            raise UnknownHandleError("the handle is unknown, used, aborted or expired")
        return hold
