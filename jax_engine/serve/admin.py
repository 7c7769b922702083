"""What the holder of the admin key may do: put the server to sleep, wake it, and change its weights and adapters."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from jax_engine.api import lifecycle
from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.config import MAX_ADAPTER_NAME
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.settings import one_of
from jax_engine.serve.access_log import quoted
from jax_engine.serve.admin_folder import AdminFolder
from jax_engine.serve.errors import EngineUnavailableError, ForbiddenError, StorageError
from jax_engine.serve.service import Service

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Admin:
    """Both transports call it, on the event loop, once they have checked the key."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._folder = AdminFolder(service.config.admin_dir)
        self._changing = asyncio.Lock()
        self._changes: set[asyncio.Task[Any]] = set()

    async def sleep(self, level: object, mode: str) -> None:
        """New requests are refused from the start. Running ones finish if `mode` is "wait", or are aborted."""
        service = self._service
        with lifecycle.callers_fault("level"):
            checked = lifecycle.sleep_level(service.instance, level)
        with lifecycle.callers_fault("mode"):
            one_of("wait", "abort")("mode", mode)

        async def fall_asleep() -> None:
            await service.pause("asleep")
            if mode == "abort":
                service.abort_all()
            await self._on_thread(partial(lifecycle.sleep, service.instance, checked))
            logger.info("Asleep at level %d", checked)

        await self._in_turn(fall_asleep)

    async def wake_up(self, tags: Sequence[str]) -> None:
        async def wake() -> None:
            await self._on_thread(partial(lifecycle.wake_up, self._service.instance))
            logger.info("Awake")

        with lifecycle.callers_fault("tags"):
            wakes_pool = lifecycle.wakes_pool(tags or None)
        if wakes_pool:
            await self._in_turn(wake)

    async def update_weights(self, files: Sequence[Path]) -> int:
        """Returns the new version. Running requests end on the old weights, and later ones wait for the new."""

        async def update() -> int:
            began = time.monotonic()
            try:
                version = await self._on_thread(partial(lifecycle.update_from_files, self._service.instance, files))
            except OSError as error:
                raise StorageError(error) from error
            logger.info("The weights are now version %d, after %.1f s", version, time.monotonic() - began)
            return version

        return await self._in_turn(update)

    async def update_weights_at(self, field: str, path: str) -> int:
        with lifecycle.callers_fault(field):
            files = await asyncio.to_thread(self._folder.weights, field, path)
        return await self.update_weights(files)

    async def load_adapter(self, name: str, field: str, path: str, replace: bool = False) -> None:
        """Only the host's memory is written, so requests go on. `field` is what errors call the path."""
        service = self._service
        instance = service.instance
        if not instance.config.has_adapters:
            raise ForbiddenError("this server has no room for adapters; start it with --enable-lora")
        if checks.text("lora_name", name, MAX_ADAPTER_NAME) in service.model_names:
            raise InvalidRequestError("lora_name", f"lora_name {checks.shown(name)} is the model's own name")
        if not name.isprintable():
            raise InvalidRequestError(
                "lora_name", f"lora_name {checks.shown(name)} has a character that cannot be printed"
            )
        try:
            await asyncio.to_thread(lambda: instance.adapters.load(name, self._folder.adapter(field, path), replace))
        except InvalidRequestError as error:
            raise error.renamed(field) if error.field == "lora_path" else error from None
        logger.info("Loaded the adapter %s from %s", quoted(name), quoted(path))

    def unload_adapter(self, name: str) -> None:
        """Requests that have begun keep it until they end."""
        self._service.check_adapter(name)
        self._service.instance.adapters.unload(name)
        logger.info("Unloaded the adapter %s", quoted(name))

    async def _in_turn(self, change: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Makes one change at a time. One that was asked for is carried out even if its caller leaves."""
        service = self._service

        async def run() -> T:
            async with self._changing:
                service.check_started()
                try:
                    return await change()
                finally:
                    await service.pause(self._reason_to_pause())

        def ended(task: asyncio.Task[T]) -> None:
            self._changes.remove(task)
            if not task.cancelled():
                task.exception()  # The caller may have left, and asyncio logs an exception that is never read.

        self._changes.add(task := asyncio.create_task(run()))
        task.add_done_callback(ended)
        return await asyncio.shield(task)

    def _reason_to_pause(self) -> str | None:
        instance = self._service.instance
        if not instance.engine.refusal:
            return None
        return "asleep" if instance.runner.asleep else "waiting for its weights"

    async def _on_thread(self, change: Callable[[lifecycle.AfterChange], T]) -> T:
        """Runs a function of `lifecycle`. The pages that peers were to pull are gone after it, so the holds go too."""
        handover = self._service.handover
        if handover:
            handover.is_changing = True
        try:
            result = await asyncio.to_thread(change, handover.store.identify if handover else lambda: None)
        except EngineStoppedError as error:
            raise EngineUnavailableError from error
        finally:
            if handover:
                handover.is_changing = False
        if handover:
            handover.holds.release_outdated()
        return result
