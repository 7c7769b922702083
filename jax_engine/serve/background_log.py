"""Writes the server's log from a thread, since a full pipe or a slow terminal would otherwise stop the event loop."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from jax_engine.serve.config import ServerConfig

MAX_WAITING_LINES = 10_000
_SECONDS_TO_FLUSH = 2
_LOGGERS = ("jax_engine", "uvicorn", "asyncio", "grpc")  # Each of these may log on the event loop.


class BackgroundHandler(logging.Handler):
    """Drops lines while too many wait to be written, and then says how many it dropped."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._dropped = 0
        self._writer = threading.Thread(target=self._write_lines, name="jax-engine-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        self._report_dropped()
        try:
            self._lines.put(self.format(record))
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        self._report_dropped()
        self._lines.put(None)
        self._writer.join(_SECONDS_TO_FLUSH)
        super().close()

    def _report_dropped(self) -> None:
        if self._dropped:
            self._lines.put(f"{self._dropped} lines of the log were dropped, since it was not being read fast enough")
            self._dropped = 0

    def _write_lines(self) -> None:
        """It bypasses `sys.stderr`, because Python aborts at exit if a stuck thread holds that stream's lock."""
        while (line := self._lines.get()) is not None:
            unwritten = f"{line}\n".encode(errors="backslashreplace")
            with suppress(OSError):  # The server outlives its log's reader.
                while unwritten:
                    unwritten = unwritten[os.write(self._descriptor, unwritten) :]


@contextmanager
def background_log(config: ServerConfig) -> Iterator[None]:
    """Sends the log to standard error through a `BackgroundHandler`, unless the program has set up its own logging."""
    if config.uvicorn_log_level:
        level = logging.getLevelNamesMapping()[config.uvicorn_log_level.upper()]
        logging.getLogger("jax_engine.access").setLevel(level)
        logging.getLogger("uvicorn").setLevel(max(level, logging.WARNING))  # Its other lines repeat ours.
    handler = BackgroundHandler(descriptor=2)
    handler.addFilter(lambda _: not logging.root.handlers)
    earlier = {logger: logger.handlers for logger in map(logging.getLogger, _LOGGERS)}
    for logger in earlier:
        logger.handlers = [handler]
    try:
        yield
    finally:
        for logger, handlers in earlier.items():
            logger.handlers = handlers
        handler.close()
