"""The engine for asynchronous callers. Everything here runs on the event loop, except `prepare`."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from jax_engine.core import checks
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.request import Request
from jax_engine.core.sampling import SamplingParams
from jax_engine.core.updates import Update, join_by_choice
from jax_engine.instance import Instance

MAX_UNREAD_TOKENS = 16384  # for each request
GRAMMAR_THREADS = 4


class UnavailableError(Exception):
    """The server is starting, stopping or broken."""


class SlowReaderError(Exception):
    """The caller left too much output unread, so its request was aborted."""


class RequestFailedError(Exception):
    """The request ended with an error of its own."""


@dataclass
class _Mailbox:
    unread: list[Update] = field(default_factory=list)
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    overflowed: bool = False


@dataclass(eq=False)
class _Call:
    """A call that Abort can reach, from before its request has an id."""

    id: int | None = None
    aborted: bool = False


class Service:
    def __init__(self) -> None:
        self.state = "starting"
        self.broken = asyncio.Event()
        self._instance: Instance | None = None
        self._loop = asyncio.get_running_loop()
        self._mailboxes: dict[int, _Mailbox] = {}
        self._calls: dict[str, set[_Call]] = {}
        self._longest_text = 0
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS, "jax-engine-grammar")

    def start(self, instance: Instance) -> None:
        self._longest_text = instance.limits.max_model_len * max(map(len, instance.tokenizer.get_vocab()))
        self._instance, self.state = instance, "ready"

    @property
    def instance(self) -> Instance:
        if self._instance is None:
            raise UnavailableError(f"the server is {self.state}")
        return self._instance

    def prepare(self, prompt: str | Sequence[int], params: SamplingParams, keep_last: int | None) -> Request:
        """Tokenises and checks. It may be slow, so it runs on a thread of its own."""
        instance = self.instance
        tokens = self._encode(prompt, keep_last is not None) if isinstance(prompt, str) else prompt
        if keep_last is not None:
            longest = instance.limits.max_model_len - 1
            count = longest if keep_last == -1 else checks.integer("truncate_prompt_tokens", keep_last, 1, longest + 1)
            tokens = tokens[-count:]
        name = "text" if isinstance(prompt, str) else "input_ids"
        return instance.door.request(tokens, params, spare_seed=next(instance.spare_seeds()), prompt_field=name)

    def _encode(self, text: str, may_cut: bool) -> list[int]:
        """Text that could not fit is never tokenised: a few megabytes of it would take seconds and gigabytes."""
        if len(text) > self._longest_text and not may_cut:
            raise ValueError(
                f"This model's maximum context length is {self.instance.limits.max_model_len} tokens, "
                f"which cannot hold the {len(text)} characters in text"
            )
        return self.instance.tokenizer.encode(text[-self._longest_text :])

    async def generate(
        self, label: str, prompt: str | Sequence[int], params: SamplingParams, keep_last: int | None = None
    ) -> AsyncGenerator[tuple[Request, Update], None]:
        """Yields what is new in each choice. Closing the generator aborts the request."""
        if self.state != "ready":
            raise UnavailableError(f"the server is {self.state}")
        engine, call, mailbox = self.instance.engine, _Call(), _Mailbox()
        self._calls.setdefault(label, set()).add(call)
        (id,) = engine.new_ids(1)
        try:
            # A queue of slow grammars must not hold up the requests that have none.
            threads = self._grammar_threads if params.structured_outputs else None
            request = await self._loop.run_in_executor(threads, self.prepare, prompt, params, keep_last)
            self._mailboxes[id], call.id = mailbox, id
            engine.submit([id], [request], self._post)
            if call.aborted:
                engine.abort([id])
            open_choices = request.sampling.n
            while open_choices:
                for update in await self._read(mailbox):
                    open_choices -= update.finish_reason is not None
                    yield request, update
        except EngineStoppedError as error:
            raise UnavailableError(str(error)) from error
        finally:
            if self._mailboxes.pop(id, None):
                engine.abort([id])
            self._calls[label].remove(call)
            if not self._calls[label]:
                del self._calls[label]

    def abort(self, labels: Iterable[str]) -> None:
        """An empty label names no call, or it would reach those of every caller who gave none."""
        self._abort({label for label in labels if label and label in self._calls})

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, lets the others run for this long, and aborts those that are left."""
        if self.state != "broken":
            self.state = "stopping"
        deadline = self._loop.time() + seconds
        while self._calls and self.state != "broken" and self._loop.time() < deadline:
            await asyncio.sleep(0.05)
        self._abort(self._calls)

    def _abort(self, labels: Iterable[str]) -> None:
        for call in [call for label in labels for call in self._calls[label]]:
            call.aborted = True
            if call.id is not None:
                self.instance.engine.abort([call.id])

    async def _read(self, mailbox: _Mailbox) -> list[Update]:
        await mailbox.filled.wait()
        mailbox.filled.clear()
        if mailbox.overflowed:
            raise SlowReaderError(f"the stream was aborted with more than {MAX_UNREAD_TOKENS} tokens unread")
        updates, mailbox.unread = join_by_choice(mailbox.unread), []
        for update in updates:
            if update.finish_reason == "error":
                self.instance.engine.check_running()
                raise RequestFailedError(update.stop_reason)
        return updates

    def _post(self, updates: list[Update]) -> None:
        """The engine's sink. All requests share it, so a step wakes the event loop once."""
        self._loop.call_soon_threadsafe(self._sort, updates)

    def _sort(self, updates: list[Update]) -> None:
        if self.instance.engine.failure:
            self.state = "broken"
            self.broken.set()
        for update in updates:
            if mailbox := self._mailboxes.get(update.request_id):
                mailbox.unread.append(update)
                mailbox.filled.set()
                if len(mailbox.unread) > MAX_UNREAD_TOKENS:
                    mailbox.overflowed, mailbox.unread = True, []
                    del self._mailboxes[update.request_id]
                    self.instance.engine.abort([update.request_id])
