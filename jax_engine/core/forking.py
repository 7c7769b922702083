"""A process made by `os.fork` has none of its parent's threads, so whatever waits for ours or for JAX's would hang."""

import os

FORKED = (
    "an engine cannot be used in a process that was forked from one with an engine, since its threads are not copied; "
    'start the process with multiprocessing.get_context("spawn"), and make its LLM there'
)

_first_user: int | None = None


def claim_process() -> None:
    """Call it before loading a model. JAX's threads are made once, so even a new engine cannot run in a child."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise RuntimeError(FORKED)
