"""Reads the input file's lines, and turns each into the body of one of the server's routes."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.batch.input import InputFile
from jax_engine.serve.listening import MAX_REQUEST_BYTES
from jax_engine.serve.protocols.anthropic.messages import MessagesHandler
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.handler import RouteHandler
from jax_engine.serve.protocols.openai.chat import ChatCompletionHandler
from jax_engine.serve.protocols.openai.completions import CompletionHandler
from jax_engine.serve.protocols.openai.embeddings import EmbeddingHandler
from jax_engine.serve.protocols.openai.responses import ResponsesHandler
from jax_engine.serve.protocols.parsing import parse_object
from jax_engine.serve.protocols.vllm.scores import RerankHandler, ScoreHandler

_HANDLERS = (
    *(ChatCompletionHandler, CompletionHandler, ResponsesHandler, MessagesHandler),
    *(EmbeddingHandler, RerankHandler, ScoreHandler),
)
ROUTES: dict[str, type[RouteHandler[Any]]] = {
    path: kind for kind in _HANDLERS for path in (kind.path, *kind.other_paths)
}
# The same as in `jax-engine generate`. OpenAI's 16 would cut most answers short, and a base model may never stop.
SIMPLE_PROMPT_TOKENS = 512


class Line(NamedTuple):
    """One line of the input that is not blank."""

    number: int  # from 1, as an editor counts
    position: int  # among the lines that are not blank, from 0
    raw: bytes  # A line over the size limit is cut, but stays over it, so that `fields` refuses it.

    def fields(self) -> Json:
        if len(self.raw) > MAX_REQUEST_BYTES:
            raise InvalidRequestError(None, f"a line may have at most {MAX_REQUEST_BYTES} bytes")
        try:
            return parse_object(self.raw, "it")
        except InvalidRequestError as error:
            reason = error.message.replace("line 1 column", "column")
            message = f"{reason}. The file must be JSONL, with one whole object on each line"
            raise InvalidRequestError(error.field, message) from None


def custom_id(fields: Json) -> str | int | None:
    if (id := fields.get("custom_id")) is None or type(id) in (str, int):
        return id
    if isinstance(id, float) and id.is_integer() and abs(id) < 2**53:  # as pandas writes a column that has a gap
        return int(id)
    raise InvalidRequestError("custom_id", f"custom_id must be a string or an integer, not {checks.shown(id)}")


def route(fields: Json, defaults: Mapping[str, Any], simple_tokens: int) -> tuple[type[RouteHandler[Any]], Json]:
    """A line's handler and body. A line in OpenAI's format has a url and a body, and a simple line is itself a body.

    `defaults` fill in either kind. `simple_tokens` is the max_tokens of a simple prompt that has no other.
    """
    fields = _without_nulls(fields)
    if fields.keys() & {"prompt", "messages"} and "body" not in fields:
        if fields.keys() >= {"prompt", "messages"}:
            raise InvalidRequestError("prompt", "a line may have prompt or messages, but not both")
        if "messages" in fields:
            return ChatCompletionHandler, {**defaults, **fields}
        return CompletionHandler, {"max_tokens": simple_tokens, **defaults, **fields}
    if not isinstance(body := fields.get("body"), dict):
        missing = "body" if fields.keys() & {"url", "body"} else "prompt"
        message = "a line needs a prompt, or messages, or a url and a body that is a JSON object"
        raise InvalidRequestError(missing, message)
    if not isinstance(url := fields.get("url"), str) or url not in ROUTES:
        raise InvalidRequestError("url", f"url {checks.shown(url)} is not supported; use one of: {', '.join(ROUTES)}")
    if (method := fields.get("method", "POST")) != "POST":
        raise InvalidRequestError("method", f"method must be 'POST', not {checks.shown(method)}")
    return ROUTES[url], {**defaults, **_without_nulls(body)}


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Lines:
    """They are read once for their count and digest, which ignore line endings and blank lines, and again for work."""

    def __init__(self, input: InputFile, encoding: str) -> None:
        # A byte that is not UTF-8 is passed on, so that it fails only its own line.
        self._text = io.TextIOWrapper(input.file, encoding, "surrogateescape")
        self._input = input
        self.path = input.path
        digest = hashlib.sha256()
        self.count = 0
        try:
            for line in self:
                digest.update(line.raw + b"\n")
                self.count += 1
        except UnicodeError:
            raise ValueError(f"{self.path} is not {encoding} text; name its encoding with --encoding") from None
        if not self.count:
            raise ValueError(f"{self.path} has no lines")
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        read = partial(self._text.readline, MAX_REQUEST_BYTES + 1)
        position = 0
        for number, text in enumerate(iter(read, ""), 1):
            rest = text
            while rest and not rest.endswith("\n"):  # Skip the rest of a line that is too long.
                rest = read()
            self._input.check_unchanged()
            is_whole = len(text) <= MAX_REQUEST_BYTES or text.endswith("\n")
            text = text.removeprefix("\ufeff") if number == 1 else text
            if text := text.strip() if is_whole else text:
                yield Line(number, position, text.encode(errors="surrogateescape"))
                position += 1
        self._input.check_unchanged()


def check_holds_request(lines: Lines) -> None:
    """A file in which no line is a request is of another kind, which is better said before the model is loaded."""
    first_fault = ""
    for line in lines:
        try:
            route(line.fields(), {}, SIMPLE_PROMPT_TOKENS)
        except InvalidRequestError as error:
            first_fault = first_fault or f"line {line.number}: {error}"
        else:
            return
    raise ValueError(
        f"no line of {lines.path} is a request ({first_fault}). For a table, give --prompt-template, and "
        "--input-format or --encoding if it is not JSONL in UTF-8"
    )
