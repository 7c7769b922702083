"""One answer at a time from a model in this process."""

import argparse
from collections.abc import Generator, Sequence
from itertools import chain
from queue import SimpleQueue

from jax_engine.cli.flags import given
from jax_engine.core.request import Request
from jax_engine.core.sampling import SamplingParams
from jax_engine.core.updates import Update
from jax_engine.instance import Instance

CUT_SHORT = "cut short by --max-tokens or the context"


def request_for(instance: Instance, tokens: Sequence[int], name: str, arguments: argparse.Namespace) -> Request:
    """`name` is what an error calls the tokens."""
    options = given(arguments, SamplingParams)
    # Asking for a filter or a seed is asking to sample.
    samples = options.keys() & {"top_p", "top_k", "min_p", "seed"}
    params = SamplingParams(**{"temperature": 1.0 if samples else 0.0, **instance.sampling_defaults, **options})
    return instance.door.request(tokens, params, spare_seed=next(instance.spare_seeds()), prompt_field=name)


def updates(instance: Instance, request: Request) -> Generator[Update, None, None]:
    """Closing it aborts the request."""
    steps: SimpleQueue[list[Update]] = SimpleQueue()
    ids = instance.engine.new_ids(1)
    try:
        instance.engine.submit(ids, [request], steps.put)
        for update in chain.from_iterable(iter(steps.get, None)):
            if update.finish_reason == "error":
                raise ValueError(update.stop_reason)
            yield update
            if update.finish_reason:
                return
    finally:
        instance.engine.abort(ids)
