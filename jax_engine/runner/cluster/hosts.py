"""One host's view of the other hosts of its model. The hosts exchange messages, and stop or fail together."""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

from jax_engine.core import checks
from jax_engine.runner.cluster.link import Link, Message, decode, encode

logger = logging.getLogger(__name__)

T = TypeVar("T")

GRACE_SECONDS = 8  # After a failure, the first host has this long to tell its callers.
_LAST_MESSAGE_SECONDS = 1  # A host waits this long for the others to hear its last message.


def in_background(work: Callable[..., object], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="jax-engine-hosts", daemon=True).start()


class Hosts:
    """The first host has a link to each of the others. An error that leaves a `with` block fails them all."""

    def __init__(self, rank: int, count: int) -> None:
        self.rank = rank
        self.count = count
        self.joined: Future[None] = Future()  # It is set once all the hosts have joined, and only on the first host.
        self.failed: Future[BaseException] = Future()
        self.leave: Callable[[], None] = lambda: None  # what each host does once the first has said to stop
        self._links: list[Link] = []
        self._closings: list[Future[None]] = []  # one for each link
        self._inbox: SimpleQueue[tuple[int, Message] | None] = SimpleQueue()
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._ending = threading.Lock()
        self._ended = False
        self._claimed = False
        in_background(self._exit_after_grace)  # Started now, since Python 3.12 starts no thread in an exit handler.
        if rank == 0:
            in_background(self._carry_out_orders)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.fail(error)

    def claim(self) -> None:
        """Refuses a second model, since JAX's distributed runtime starts only once in a process."""
        if self._claimed:
            raise ValueError("a process can run only one model over several hosts, and this one already has")
        self._claimed = True

    def add(self, rank: int, link: Link) -> None:
        self._links.append(link)
        closed: Future[None] = Future()
        self._closings.append(closed)
        in_background(self._listen, rank, link, closed)

    def gather(self, value: Any) -> list[Any]:
        """Every host calls it, and gets all their values in order of rank. A value is what JSON can hold."""
        if self.rank:
            self._send(["value", value])
            return self.receive()[1]
        values = [value] * self.count
        for _ in range(1, self.count):
            rank, message = self._next()
            values[rank] = message[1]
        self._send(["values", values])
        return values

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Every host calls it. If the hosts differ in any of these facts, all raise an error that names the first."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in first:
                if theirs.get(name) != first[name]:
                    here, there = checks.shown(first[name]), checks.shown(theirs.get(name))
                    raise ValueError(f"the hosts differ in {name}: host 0 has {here}, and host {rank} has {there}")

    def order(self, message: Message, work: Callable[[], T]) -> T:
        """The first host sends the message to the others, and does its own part.

        A collective may never return once a host has gone, so the work runs on another thread. That lets this
        raise as soon as any host fails.
        """
        done: Future[T] = Future()

        def carry_out() -> None:
            try:
                self._send(message)
                done.set_result(work())
            except Exception as error:
                self.fail(error)

        self._orders.put(carry_out)
        self._wait_for(done)
        if self.failed.done():
            raise self.failed.result()
        return done.result()

    def receive(self) -> Message:
        """On any other host, waits for the first host's next message. Raises `SystemExit` if that says to stop."""
        _, message = self._next()
        if message[0] == "stop":
            self.leave()
            raise SystemExit(0)
        return message

    def stop(self) -> None:
        """The first host ends the others, with status 0 unless its program is ending on an uncaught error."""
        # In an exit handler, the main thread no longer counts as alive.
        uncaught = None if threading.main_thread().is_alive() else getattr(sys, "last_value", None)
        if uncaught and not self._ended:
            self.fail(uncaught)
            self._exit_failed()
        self._wait_for(self.joined)
        if self._end():
            self._send(["stop"])
            wait(self._closings, _LAST_MESSAGE_SECONDS)
            self.leave()

    def fail(self, error: BaseException, reason: str | None = None) -> None:
        """Makes every host's process exit with status 1, whatever its threads are doing."""
        if not self._end():
            return
        reason = reason or f"host {self.rank} failed: {str(error) or type(error).__name__}"
        atexit.register(self._exit_failed)  # The last to be registered runs first.
        unforeseen = None if isinstance(error, ValueError | OSError) else error
        logger.error("All hosts are stopping: %s", reason, exc_info=unforeseen)
        self._send(["failed", reason])
        self.failed.set_result(error)
        self._inbox.put(None)
        if self.rank:
            self._exit_failed()

    def _exit_after_grace(self) -> None:
        self.failed.result()
        time.sleep(GRACE_SECONDS)
        self._exit_failed()

    def _exit_failed(self) -> NoReturn:
        """On an ordinary exit, JAX would wait for the hosts that have gone, and for any collective left stuck."""
        wait(self._closings, _LAST_MESSAGE_SECONDS)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(1)

    def _end(self) -> bool:
        """Returns True only for the first stop or failure. Links close after either, which is not another failure."""
        with self._ending:
            first = not self._ended
            self._ended = True
        return first

    def _send(self, message: Message) -> None:
        encoded = encode(message)
        for link in self._links:
            link.outgoing.put(encoded)

    def _next(self) -> tuple[int, Message]:
        if self.failed.done() or (received := self._inbox.get()) is None:
            raise self.failed.result()
        return received

    def _wait_for(self, future: Future[Any]) -> None:
        wait([future, self.failed], return_when=FIRST_COMPLETED)

    def _carry_out_orders(self) -> None:
        while True:
            self._orders.get()()

    def _listen(self, rank: int, link: Link, closed: Future[None]) -> None:
        try:
            while (message := decode(next(link.incoming)))[0] not in ("stop", "failed"):
                self._inbox.put((rank, message))
        except Exception:  # gRPC does not tell a server why a stream broke.
            message = ["failed", f"host {rank} was lost: its connection closed or fell silent"]
        link.outgoing.put(None)  # This tells the other host that its last message was heard.
        closed.set_result(None)
        if message[0] == "failed":
            self.fail(ConnectionError(message[1]), message[1])
        elif self._end():
            self._inbox.put((rank, message))
