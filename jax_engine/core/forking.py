"""A process made by `os.fork` has none of its parent's threads, so waiting for the engine or JAX there would hang."""

import os

FORKED = (
    "an engine cannot be used in a process that was forked from one with an engine, since its threads are not copied; "
    'start the process with multiprocessing.get_context("spawn"), and make its LLM there'
)

_claimed_by: int | None = None  # the id of the process that first loaded a model


def claim_process() -> None:
    """Call it before loading a model. JAX starts its threads only once, so even a new engine cannot run in a fork."""
    global _claimed_by
    _claimed_by = _claimed_by or os.getpid()
    if _claimed_by != os.getpid():
        raise RuntimeError(FORKED)
