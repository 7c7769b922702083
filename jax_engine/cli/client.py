"""A client of any OpenAI-compatible server. aiohttp is slow to import, so commands import this when they need it."""

import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from jax_engine.cli.terminal import one_line

_SECONDS_TO_CONNECT = 30
_SECONDS_IDLE = 2  # uvicorn closes a connection after 5, and a request sent at that moment would fail.
_LONGEST_MESSAGE = 500
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class ServerError(ValueError):
    """The server refused, failed or could not be reached."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message[:_LONGEST_MESSAGE]))


class StreamEvent(NamedTuple):
    """One server-sent event of a streamed completion or chat."""

    text: str
    reasoning: str
    finish_reason: str | None
    has_tokens: bool  # A token may have no text, so this is False only for events such as the role or the usage.
    usage: tuple[int, int] | None  # the tokens in the prompt and in the answer


def _error_message(body: bytes) -> str:
    with suppress(*_WRONG_SHAPE):
        return str(json.loads(body)["error"]["message"])
    return body.decode(errors="replace")


def _parse_event(data: bytes) -> StreamEvent:
    event = json.loads(data)
    if event.get("error"):
        raise ServerError(f"the answer failed: {_error_message(data)}")
    choice = (event["choices"] or [{}])[0]
    delta = choice.get("delta") or {}
    finish_reason = choice.get("finish_reason")
    if finish_reason in ("abort", "error"):
        raise ServerError(f"the server ended the answer with finish_reason {finish_reason}")
    text = str(choice.get("text") or delta.get("content") or "")
    reasoning = str(delta.get("reasoning") or delta.get("reasoning_content") or "")
    has_tokens = bool(text or reasoning or (choice and not finish_reason and not delta.get("role")))
    usage = event.get("usage")
    counts = (int(usage["prompt_tokens"]), int(usage["completion_tokens"])) if usage else None
    return StreamEvent(text, reasoning, finish_reason, has_tokens, counts)


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url

    async def first_model(self) -> str:
        async with self._reply("GET", "/models", timeout=aiohttp.ClientTimeout(_SECONDS_TO_CONNECT)) as response:
            return str(json.loads(await response.read())["data"][0]["id"])

    async def stream(self, route: str, body: Mapping[str, Any]) -> AsyncGenerator[StreamEvent, None]:
        """Yields the events of a streamed request. Closing the generator closes the connection, which aborts it."""
        done = False
        async with self._reply("POST", route, json={**body, "stream": True}) as response:
            async for line in response.content:
                if done or not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:")
                done = data.strip() == b"[DONE]"
                if not done:
                    yield _parse_event(data)
        if not done:
            raise ServerError("the stream ended before the answer did")

    @asynccontextmanager
    async def _reply(self, method: str, route: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self._url + route, allow_redirects=False, **options) as response:
                if response.status != 200:
                    raise ServerError(
                        f"HTTP {response.status}: {_error_message(await response.read()) or response.reason}"
                    )
                yield response
        except ServerError:
            raise
        except (aiohttp.ClientError, HttpProcessingError, TimeoutError) as error:
            raise ServerError(f"the connection failed: {str(error) or 'it timed out'}") from error
        except _WRONG_SHAPE as error:
            raise ServerError(f"the reply to {route} is not in OpenAI's format") from error


@asynccontextmanager
async def connect(url: str, api_key: str | None) -> AsyncIterator[Client]:
    """`url` is the server's root, with or without /v1."""
    if not url.startswith(("http://", "https://")):
        raise ValueError("the server's URL must begin with http:// or https://")
    key = api_key or os.environ.get("OPENAI_API_KEY", "")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key must be printable ASCII, or no header could carry it")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_SECONDS_IDLE),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=_SECONDS_TO_CONNECT),
    ) as session:
        yield Client(session, url.rstrip("/").removesuffix("/v1") + "/v1")
