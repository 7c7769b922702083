"""Answer one prompt, streaming the text."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from jax_engine.api.instance import ModelInstance
from jax_engine.cli import local
from jax_engine.cli.flags import add_engine_settings, add_sampling, add_template_variables, engine_config
from jax_engine.cli.parser import CommandParser
from jax_engine.cli.terminal import printable
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.types import Request
from jax_engine.media.reader import ImageSource
from jax_engine.text.conversation import Conversation


def add_arguments(parser: CommandParser) -> None:
    add_engine_settings(parser)
    parser.add_argument("prompt", help="the user's message; - reads it from standard input")
    parser.add_argument(
        "--image", action="append", default=[], metavar="PATH", help="an image to put before it; may be repeated"
    )
    template_flags = parser.add_mutually_exclusive_group()
    template_flags.add_argument("--system", "--system-prompt", help="a system message")
    template_flags.add_argument(
        "--raw", action="store_true", help="continue the prompt as it is, with no chat template"
    )
    add_template_variables(parser)
    add_sampling(parser, max_tokens=None)


def _request(
    instance: ModelInstance, prompt: str, images: Sequence[ImageSource], arguments: argparse.Namespace
) -> Request:
    if arguments.raw:
        return local.request_for(instance, prompt, "the prompt", arguments, images)
    if not instance.tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template; pass --raw to continue the prompt as it is")
    messages: list[dict[str, Any]] = (
        [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    )
    names = {f"messages[{len(messages)}].content[{index}]": image.field for index, image in enumerate(images)}
    parts = [{"type": "image", "image": image.value} for image in images]
    messages.append({"role": "user", "content": [*parts, {"type": "text", "text": prompt}]})
    try:
        return local.request_for(instance, Conversation(messages=messages), "the prompt", arguments)
    except InvalidRequestError as error:
        raise (error.renamed(names[error.field]) if error.field in names else error) from None


def _chunk_sizes(instance: ModelInstance, length: int) -> Iterator[int]:
    """Yields the size of each chunk that a prompt is computed in when it runs alone."""
    while length:
        size = instance.runner.programs.buckets.fitting(min(length, instance.limits.max_num_batched_tokens))
        yield size
        length -= size


def _stream(instance: ModelInstance, request: Request) -> None:
    start = time.perf_counter()
    times = []
    displayed = printable if sys.stdout.isatty() else str
    for update in local.updates(instance, request):
        times.append(time.perf_counter())
        print(displayed(update.text), end="\n" if update.finish_reason else "", flush=True)
    rate = f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
    cut = f"; {local.CUT_SHORT}" if update.finish_reason == "length" else ""
    drafts = f"; {update.accepted} of {update.drafted} drafts accepted" if update.drafted else ""
    print(
        f"[{len(request.prompt)} prompt tokens in {times[0] - start:.2f} s, {len(times)} new tokens{rate}"
        f"{drafts}{cut}]",
        file=sys.stderr,
    )


def run(arguments: argparse.Namespace) -> None:
    config = engine_config(arguments, max_num_seqs=1)
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    images = list(map(local.read_image, arguments.image))
    with closing(local.start(config)) as instance:
        request = _request(instance, prompt, images, arguments)
        # Compile now, so that the reported speeds leave it out.
        instance.warm_up([*_chunk_sizes(instance, len(request.prompt)), 1])
        _stream(instance, request)
