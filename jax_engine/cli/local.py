"""Runs one request at a time on a model in this process, for `generate` and `chat`."""

import argparse
from collections.abc import Generator, Mapping, Sequence
from itertools import chain
from queue import SimpleQueue

from jax_engine.api.instance import ModelInstance
from jax_engine.cli.flags import passed_flags
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.text.chat_template import ChatInput
from jax_engine.text.prompt import Prompt, PromptEncoder

CUT_SHORT = "cut short by --max-tokens or the context"


def _encoder(instance: ModelInstance) -> PromptEncoder:
    return PromptEncoder(instance.tokenizer, instance.limits.max_model_len)


def rendered(instance: ModelInstance, messages: Sequence[Mapping[str, str]]) -> Prompt:
    return _encoder(instance).render(ChatInput(messages=messages))


def request_for(instance: ModelInstance, prompt: Prompt, name: str, arguments: argparse.Namespace) -> Request:
    """Builds a validated request from a prompt and the sampling flags. `name` is what an error calls the prompt."""
    tokens = _encoder(instance).encode(prompt, name, add_special_tokens=isinstance(prompt, str))
    options = {option: value for option, value in passed_flags(arguments, SamplingParams).items() if value is not None}
    # The default is greedy, but a filter or a seed shows that the user wants sampling.
    samples = options.keys() & {"top_p", "top_k", "min_p", "seed"}
    defaults = {"temperature": 1.0 if samples else 0.0, "max_tokens": None, **instance.sampling_defaults}
    params = SamplingParams(**defaults | options)
    return instance.validator.request(tokens, params, spare_seed=next(instance.spare_seeds()), prompt_field=name)


def updates(instance: ModelInstance, request: Request) -> Generator[Update, None, None]:
    """Submits a request and yields its updates. Closing the generator aborts the request."""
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
