"""Changes to a running instance: new weights, sleep and waking. Each waits until no request is running."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from jax_engine.api.instance import ModelInstance
from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.settings import one_of

if TYPE_CHECKING:
    from jax_engine.runner.weight_backup import WeightBackup
    from jax_engine.weights.sources.update import WeightUpdate

T = TypeVar("T")

# It runs on the engine's thread after a change, even one that failed, and before any later request or command.
AfterChange = Callable[[], None]


def _nothing() -> None:
    pass


def _refusal(instance: ModelInstance) -> str | None:
    """Why the engine cannot take requests in its present state, or None if it can."""
    if any(runner.asleep for runner in instance.runners):
        return "the engine is asleep; call wake_up first"
    if missing := instance.runner.store.missing:
        return f"the weights of {len(missing)} modules, such as {missing[0]}, were freed; call update_weights first"
    return None


def _when_idle(instance: ModelInstance, change: Callable[[], T], after: AfterChange) -> T:
    def work() -> T:
        try:
            return change()
        finally:
            instance.engine.refusal = _refusal(instance)
            after()

    future = instance.engine.call_when_idle(work)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, a change that has not begun never does.


def _drop_cached_pages(instance: ModelInstance) -> None:
    instance.engine.loop.cache.clear()


def _apply(
    instance: ModelInstance, update: "WeightUpdate", backup: "WeightBackup | None", after: AfterChange = _nothing
) -> int:
    def apply() -> int:
        instance.runner.update(update.parts, backup)
        _drop_cached_pages(instance)
        instance.weight_version += 1
        return instance.weight_version

    return _when_idle(instance, apply, after)


def update_weights(instance: ModelInstance, weights: object) -> int:
    from jax_engine.weights.sources.update import read_update  # It imports JAX.

    return _apply(instance, read_update(instance.runner.store.unfilled, weights), backup=None)


@contextmanager
def callers_fault(field: str | None) -> Iterator[None]:
    """Makes a `ValueError` of the block, which checks what a caller sent, into a refusal."""
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(field, str(error)) from None


def update_from_files(instance: ModelInstance, files: Sequence[Path], after: AfterChange = _nothing) -> int:
    """Takes safetensors files. Requests go on while they are checked, and any failure leaves the old weights."""
    from jax_engine.runner.weight_backup import WeightBackup  # These import JAX.
    from jax_engine.weights.sources.update_files import read_update_files

    store = instance.runner.store
    with callers_fault(None):
        instance.config.require_one_host("update_weights")
        update = read_update_files(store.unfilled, files)
        store.check(update.parts)
        with tempfile.TemporaryFile(buffering=0) as file:  # A buffer could not be flushed to a full disk before a seek.
            return _apply(instance, update, WeightBackup(file), after)


def compile_updates(instance: ModelInstance) -> None:
    """Compiles all that `update_from_files` may run. Meanwhile the pool is freed, to make room for a module's copy."""
    sleep(instance, 1)
    instance.runner.store.rehearse_update()
    wake_up(instance)


def sleep_level(instance: ModelInstance, level: object) -> int:
    if (checked := checks.integer("level", level, 1, 2)) == 2:
        instance.config.require_one_host("sleep at level 2")
    return checked


def sleep(instance: ModelInstance, level: int, after: AfterChange = _nothing) -> None:
    def free() -> None:
        _drop_cached_pages(instance)
        instance.runner.sleep(level)
        for draft in instance.runners[1:]:  # Nothing would bring a draft model's weights back.
            draft.sleep(1)

    _when_idle(instance, free, after)


def wakes_pool(tags: object) -> bool:
    """Reads vLLM's tags. Waking only "weights" does nothing, since they can be updated while asleep."""
    listed = ["kv_cache"] if tags is None else checks.items("tags", tags, 2)
    return "kv_cache" in [one_of("weights", "kv_cache")("the tag", tag) for tag in listed]


def wake_up(instance: ModelInstance, after: AfterChange = _nothing) -> None:
    def allocate() -> None:
        for runner in instance.runners:
            runner.wake_up()

    _when_idle(instance, allocate, after)
