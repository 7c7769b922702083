"""Hold a conversation with a model, or with a server."""

import argparse
import asyncio
import base64
import mimetypes
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager
from importlib import import_module
from typing import Any

from jax_engine.cli import local
from jax_engine.cli.flags import (
    add_api_key,
    add_engine_settings,
    add_sampling,
    add_template_variables,
    engine_config,
    passed_flags,
    template_variables,
)
from jax_engine.cli.parser import CommandParser
from jax_engine.cli.terminal import one_line, printable
from jax_engine.core.config import EngineConfig
from jax_engine.core.events import content_of, reasoning_of
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.text.conversation import Conversation

Messages = list[dict[str, Any]]
# An answerer passes each delta of the answer to the callback as it arrives, and returns the finish reason.
Answerer = Callable[[Messages, Callable[[str], None]], str | None]

_DEFAULT_URL = "http://127.0.0.1:8000/v1"
_SECONDS_BETWEEN_INTERRUPTS = 1


def add_arguments(parser: CommandParser) -> None:
    add_engine_settings(parser, optional_model=True)
    parser.add_argument("--system", "--system-prompt", help="a system message")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="answer this one message and end")
    parser.add_argument(
        "--image", action="append", default=[], metavar="PATH", help="an image for the first message; may be repeated"
    )
    server = parser.add_argument_group("server", "With no model, the conversation is with an OpenAI-compatible server.")
    server.add_argument("--url", help=f"where it is [{_DEFAULT_URL}]")
    server.add_argument("--model-name", help="the model to ask for [the first that it lists]")
    add_api_key(server)
    add_template_variables(parser)
    add_sampling(parser, max_tokens=None)


def _note(*words: str) -> None:
    print(*words, file=sys.stderr, flush=True)


def _show_reasoning(text: str) -> None:
    if text:
        print(printable(text), end="", file=sys.stderr, flush=True)


@contextmanager
def _local_answerer(arguments: argparse.Namespace) -> Iterator[Answerer]:
    if arguments.url or arguments.model_name or arguments.api_key:
        raise ValueError("--url, --model-name and --api-key are for a server; leave out them or the model")

    def answer(messages: Messages, show: Callable[[str], None]) -> str | None:
        request = local.request_for(instance, Conversation(messages=messages), "the conversation", arguments)
        with closing(local.updates(instance, request)) as updates:
            for update in updates:
                _show_reasoning(reasoning_of(update.events))
                show(content_of(update.events))
        return update.finish_reason

    with closing(local.start(engine_config(arguments, max_num_seqs=1))) as instance:
        if not instance.tokenizer.chat_template:
            raise ValueError(f"{arguments.model} has no chat template; `jax-engine generate --raw` needs none")
        # Validate the flags now, since a wrong one would otherwise fail every message.
        local.request_for(instance, [0], "", arguments)
        yield answer


@contextmanager
def _server_answerer(arguments: argparse.Namespace) -> Iterator[Answerer]:
    from jax_engine.cli.client import connect

    if unused := sorted(passed_flags(arguments, EngineConfig).keys() - {"model", "seed"}):
        raise ValueError(f"--{unused[0].replace('_', '-')} is for a local model, and none is named")
    url = arguments.url or _DEFAULT_URL
    options = {name: value for name, value in passed_flags(arguments, SamplingParams).items() if value is not None}
    if variables := template_variables(arguments):
        options["chat_template_kwargs"] = variables

    async def first_model() -> str:
        async with connect(url, arguments.api_key) as client:
            return await client.first_model()

    async def answer(messages: Messages, show: Callable[[str], None]) -> str | None:
        body = {"model": model, "messages": messages, **options}
        finish_reason = None
        async with (
            connect(url, arguments.api_key) as client,
            aclosing(client.stream("/chat/completions", body)) as events,
        ):
            async for event in events:
                _show_reasoning(event.reasoning)
                show(event.text)
                finish_reason = event.finish_reason or finish_reason
        return finish_reason

    model = arguments.model_name or asyncio.run(first_model())
    yield lambda messages, show: asyncio.run(answer(messages, show))


def _image_part(path: str) -> dict[str, Any]:
    """A file becomes a data URL, which a server takes as well as a local model."""
    image = local.read_image(path).value
    if isinstance(image, bytes):
        media_type = mimetypes.guess_type(path)[0] or "image/png"
        image = f"data:{media_type};base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": image}}


class _Session:
    """The turns so far, which are sent again with each new message."""

    def __init__(self, answerer: Answerer, system: str | None, image_parts: Sequence[dict[str, Any]]) -> None:
        self._answerer = answerer
        self._image_parts = image_parts
        self._opening: Messages = [] if system is None else [{"role": "system", "content": system}]
        self.turns: Messages = []

    def ask(self, text: str) -> None:
        """A turn that fails leaves the conversation as it was. One that is interrupted keeps what was shown."""
        question: dict[str, Any] = {"role": "user", "content": text}
        if self._image_parts and not self.turns:
            question["content"] = [*self._image_parts, {"type": "text", "text": text}]
        deltas: list[str] = []

        def show(delta: str) -> None:
            deltas.append(delta)
            print(printable(delta), end="", flush=True)

        def keep() -> None:
            self.turns += [question, {"role": "assistant", "content": "".join(deltas)}]

        try:
            finish_reason = self._answerer([*self._opening, *self.turns, question], show)
        except KeyboardInterrupt:
            if any(deltas):
                keep()
            raise
        finally:
            if deltas:
                print(flush=True)
        keep()
        if finish_reason == "length":
            _note(f"[{local.CUT_SHORT}]")


def _converse(conversation: _Session, prompt: str) -> bool:
    """Answers lines until the input ends. Returns whether every message was answered."""
    all_answered = True
    last_interrupt = float("-inf")
    while True:
        try:
            line = input(prompt)
            if line.strip() == "/clear":
                conversation.turns.clear()
            elif line.strip():
                try:
                    conversation.ask(line)
                except ValueError as error:
                    all_answered = False
                    _note(f"jax-engine: error: {one_line(str(error))} (earlier turns are kept; /clear forgets them)")
        except EOFError:
            return all_answered
        except KeyboardInterrupt:
            if time.monotonic() < last_interrupt + _SECONDS_BETWEEN_INTERRUPTS:
                raise
            last_interrupt = time.monotonic()
            _note("[stopped; Ctrl-D, or Ctrl-C twice, ends the chat]")


@contextmanager
def _catching_ctrl_c() -> Iterator[None]:
    """Makes Ctrl-C raise KeyboardInterrupt in the body. If that escapes, the signal takes its usual effect."""
    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler if before is signal.SIG_DFL else before)
    try:
        yield
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, before)
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)


def run(arguments: argparse.Namespace) -> None:
    image_parts = list(map(_image_part, arguments.image))
    open_answerer = _server_answerer if arguments.model is None else _local_answerer
    with open_answerer(arguments) as answerer:
        conversation = _Session(answerer, arguments.system, image_parts)
        if arguments.quick is not None:
            conversation.ask(arguments.quick)
            return
        if interactive := sys.stdin.isatty() and sys.stdout.isatty():
            import_module("readline")  # It gives `input` editing, a history, and lines beyond the terminal's limit.
            _note("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D ends it.")
        with _catching_ctrl_c():
            all_answered = _converse(conversation, "> " if interactive else "")
    if interactive:
        print()
    elif not all_answered:
        sys.exit(1)
