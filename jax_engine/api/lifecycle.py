"""Changes to a running instance: new weights, sleep and waking. Each waits until no request is running."""

from collections.abc import Callable
from typing import TypeVar

from jax_engine.api.instance import ModelInstance

T = TypeVar("T")


def _refusal(instance: ModelInstance) -> str | None:
    """Why the engine cannot take requests in its present state, or None if it can."""
    if any(runner.asleep for runner in instance.runners):
        return "the engine is asleep; call wake_up first"
    if missing := instance.runner.store.missing:
        return f"the weights of {len(missing)} modules, such as {missing[0]}, were freed; call update_weights first"
    return None


def _when_idle(instance: ModelInstance, change: Callable[[], T]) -> T:
    def work() -> T:
        try:
            return change()
        finally:
            instance.engine.refusal = _refusal(instance)

    future = instance.engine.call_when_idle(work)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, a change that has not begun never does.


def _drop_cached_pages(instance: ModelInstance) -> None:
    instance.engine.loop.cache.flush("")  # An `LLM` is one tenant.


def update_weights(instance: ModelInstance, weights: object) -> int:
    from jax_engine.weights.sources.update import read_update  # It imports JAX.

    update = read_update(instance.runner.store.unfilled, weights)

    def apply() -> int:
        instance.runner.update(update.parts)
        _drop_cached_pages(instance)
        instance.weight_version += 1
        return instance.weight_version

    return _when_idle(instance, apply)


def sleep(instance: ModelInstance, level: int) -> None:
    def free() -> None:
        _drop_cached_pages(instance)
        instance.runner.sleep(level)
        for draft in instance.runners[1:]:  # Nothing would bring a draft model's weights back.
            draft.sleep(1)

    _when_idle(instance, free)


def wake_up(instance: ModelInstance) -> None:
    def allocate() -> None:
        for runner in instance.runners:
            runner.wake_up()

    _when_idle(instance, allocate)
