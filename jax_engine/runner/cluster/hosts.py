"""The hosts of one model, as one of them sees the rest. They agree, they stop together, and they fail together."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

from jax_engine.core import checks
from jax_engine.runner.cluster.link import Link, Message, encode

logger = logging.getLogger(__name__)

T = TypeVar("T")

GRACE_SECONDS = 10  # that the first host has, after a failure, to tell its callers


def in_background(work: Callable[..., object], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="jax-engine-hosts", daemon=True).start()


def _exit_failed() -> NoReturn:
    """On an ordinary exit, JAX would wait for the hosts that have gone and for any collective that they left stuck."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(1)


class Hosts:
    """The first host has a link to each of the others. An error that leaves a `with` block fails them all."""

    def __init__(self, rank: int, count: int) -> None:
        self.rank, self.count = rank, count
        self.failed: Future[BaseException] = Future()
        self.leave: Callable[[], None] = lambda: None  # what each host does once the first has said to stop
        self._links: list[Link] = []
        self._inbox: SimpleQueue[tuple[int, Message] | None] = SimpleQueue()
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._joined: Future[None] = Future()
        self._ending, self._ended = threading.Lock(), False
        self._claimed = False
        if rank == 0:
            in_background(self._carry_out_orders)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.fail(error)

    def claim(self) -> None:
        """JAX's distributed runtime starts only once in a process."""
        if self._claimed:
            raise ValueError("a process can run only one model over several hosts, and this one already has")
        self._claimed = True

    def add(self, rank: int, link: Link) -> None:
        self._links.append(link)
        in_background(link.beat)
        in_background(self._listen, rank, link)
        if len(self._links) == self.count - 1:
            self._joined.set_result(None)

    def gather(self, value: Any) -> list[Any]:
        """Every host calls it, and gets all their values in order of rank. A value is what JSON can hold."""
        if self.rank:
            self._send(["value", value])
            return self.receive()[1]
        values = {0: value} | {rank: message[1] for rank, message in (self._next() for _ in range(self.count - 1))}
        self._send(["values", ordered := [values[rank] for rank in range(self.count)]])
        return ordered

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Every host calls it. They all raise if they differ in any of these, and name the first."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in first:
                if theirs.get(name) != first[name]:
                    here, there = checks.shown(first[name]), checks.shown(theirs.get(name))
                    raise ValueError(f"the hosts differ in {name}: host 0 has {here}, and host {rank} has {there}")

    def order(self, message: Message, work: Callable[[], T]) -> T:
        """The first host sends the message to the others, and does its own part.

        That runs on another thread, since a collective may never return once a host has gone. This does.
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
        """Another host waits for the first's next message. If that says to stop, it raises `SystemExit`."""
        _, message = self._next()
        if message == ["stop"]:
            self.leave()
            raise SystemExit(0)
        return message

    def stop(self) -> None:
        """The first host ends the others, with status 0 unless its program is ending on an uncaught error."""
        uncaught = None if threading.main_thread().is_alive() else getattr(sys, "last_value", None)
        if uncaught and not self._ended:
            self.fail(uncaught)
            _exit_failed()
        self._wait_for(self._joined)
        if self._end():
            self._send(["stop"])
            self.leave()

    def fail(self, error: BaseException, reason: str | None = None) -> None:
        """Every host's process then exits with status 1, whatever its threads are doing."""
        if not self._end():
            return
        reason = reason or f"host {self.rank} failed: {str(error) or type(error).__name__}"
        atexit.register(_exit_failed)  # The last to be registered runs first.
        deadline = threading.Timer(GRACE_SECONDS, _exit_failed)
        deadline.daemon = True
        deadline.start()
        unforeseen = None if isinstance(error, ValueError | OSError) else error
        logger.error("All hosts are stopping: %s", reason, exc_info=unforeseen)
        self.failed.set_result(error)
        self._inbox.put(None)
        self._send(["failed", reason])
        if self.rank:
            _exit_failed()

    def _end(self) -> bool:
        """True only for the first stop or failure. Links close after either, and that is no news."""
        with self._ending:
            first, self._ended = not self._ended, True
        return first

    def _send(self, message: Message) -> None:
        encoded = encode(message)
        for link in self._links:
            link.send(encoded)

    def _next(self) -> tuple[int, Message]:
        if self.failed.done() or (received := self._inbox.get()) is None:
            raise self.failed.result()
        return received

    def _wait_for(self, future: Future[Any]) -> None:
        wait([future, self.failed], return_when=FIRST_COMPLETED)

    def _carry_out_orders(self) -> None:
        while True:
            self._orders.get()()

    def _listen(self, rank: int, link: Link) -> None:
        try:
            while (message := link.receive())[0] not in ("stop", "failed"):
                self._inbox.put((rank, message))
        except Exception as error:
            message = ["failed", f"host {rank} was lost ({error})"]
        if message[0] == "failed":
            self.fail(ConnectionError(message[1]), message[1])
        elif self._end():
            self._inbox.put((rank, message))
