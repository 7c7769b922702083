"""Runs one request at a time on a model in this process, for `generate` and `chat`."""

import argparse
import os
import re
from collections.abc import Generator, Sequence
from itertools import chain
from queue import SimpleQueue

from jax_engine.api.instance import ModelInstance
from jax_engine.cli.flags import passed_flags, template_variables
from jax_engine.core.config import EngineConfig
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.media.limits import MAX_IMAGE_BYTES
from jax_engine.media.reader import ImageSource
from jax_engine.text.chat import ChatEncoder, ChatSettings
from jax_engine.text.conversation import Conversation
from jax_engine.text.prompt import Prompt

CUT_SHORT = "cut short by --max-tokens or the context"


def start(config: EngineConfig) -> ModelInstance:
    """Loads the model. If --lora-modules names an adapter, every request uses it."""
    if len(config.lora_modules or ()) > 1:
        raise ValueError("this command answers with one adapter, but --lora-modules names several")
    instance = ModelInstance(config)
    instance.validator.require_task(pools=False)
    return instance


def read_image(path: str) -> ImageSource:
    """The user's own command line may name any file. A URL is read under the same rule as a request's."""
    if re.match("(data|https?|file):", path):
        return ImageSource(path, "--image")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return ImageSource(file.read(MAX_IMAGE_BYTES + 1), f"--image {path}")
    except OSError as error:
        raise ValueError(f"--image {path} cannot be read: {error.strerror}") from None


def request_for(
    instance: ModelInstance,
    prompt: Prompt | Conversation,
    name: str,
    arguments: argparse.Namespace,
    images: Sequence[ImageSource] = (),
) -> Request:
    """Builds a validated request from a prompt and the sampling flags. `name` is what an error calls the prompt.

    `images` are those of a plain prompt. A conversation holds its own.
    """
    options = {option: value for option, value in passed_flags(arguments, SamplingParams).items() if value is not None}
    # The default is greedy, but a filter or a seed shows that the user wants sampling.
    samples = options.keys() & {"top_p", "top_k", "min_p", "seed"}
    defaults = {"temperature": 1.0 if samples else 0.0, "max_tokens": None, **instance.sampling_defaults}
    params = SamplingParams(**defaults | options)
    encoder = instance.prompt_encoder
    detokenizer = None
    pending = instance.images.open(images)
    if isinstance(prompt, Conversation):
        settings = ChatSettings(variables=template_variables(arguments))
        prompt, params, detokenizer = ChatEncoder(instance.tokenizer, encoder, settings).prepare(prompt, params)
        pending = list(prompt.images)
    tokens = encoder.encode(prompt, name, add_special_tokens=isinstance(prompt, str), images=pending)
    loaded = instance.images.load(pending)
    seed = next(instance.spare_seeds())
    adapter = next(map(instance.adapters.get, instance.adapters.names()), None)
    return instance.validator.request(
        tokens, params, spare_seed=seed, prompt_field=name, detokenizer=detokenizer, adapter=adapter, images=loaded
    )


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
