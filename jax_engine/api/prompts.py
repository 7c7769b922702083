"""Turns the arguments of a Python call into validated requests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.types import Request
from jax_engine.core.request.validator import RequestValidator, ValidatedParams
from jax_engine.text.chat_template import ChatInput
from jax_engine.text.prompt import PromptEncoder


class TokensPrompt(TypedDict):
    """A prompt that is already tokenised, as in vLLM."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


Prompt = str | TokensPrompt | Mapping[str, Any]


class TokenizedPrompt(NamedTuple):
    """A prompt as token ids, which have not been validated."""

    field: str  # what an error calls it
    text: str | None
    tokens: object
    cache_salt: object = None


class PromptRequest(NamedTuple):
    """A validated request, with its prompt's text for the result."""

    request: Request
    text: str | None


def listed_prompts(prompts: object) -> list[object]:
    return [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts, checks.INT64_MAX)


def read_prompt(encoder: PromptEncoder, prompt: object) -> TokenizedPrompt:
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(fields, Mapping) or not fields.keys() & {"prompt", "prompt_token_ids"}:
        raise InvalidRequestError(
            "prompt", f"a prompt is a string or a dict with prompt_token_ids, not {checks.shown(prompt)}"
        )
    if unknown := [key for key in fields if key not in ("prompt", "prompt_token_ids", "cache_salt")]:
        raise InvalidRequestError(str(unknown[0]), f"{checks.shown(unknown[0])} in a prompt is not supported")
    text = fields.get("prompt")
    ids = fields.get("prompt_token_ids")
    salt = fields.get("cache_salt")
    if text is not None and not isinstance(text, str):
        raise InvalidRequestError("prompt", f"prompt must be a string, not {checks.shown(text)}")
    if ids is not None:
        return TokenizedPrompt("prompt_token_ids", text, ids, salt)
    if text is None:
        raise InvalidRequestError("prompt", "prompt and prompt_token_ids cannot both be None")
    return TokenizedPrompt("prompt", text, encoder.encode(text, "prompt", add_special_tokens=True), salt)


def read_chat(encoder: PromptEncoder, chat: ChatInput) -> TokenizedPrompt:
    prompt = encoder.render(chat)
    return TokenizedPrompt("messages", prompt.text, encoder.encode(prompt, "messages", add_special_tokens=False))


def _one_per_prompt(name: str, values: Any, count: int) -> list[Any]:
    listed = checks.items(name, values, checks.INT64_MAX)
    if len(listed) != count:
        raise InvalidRequestError(name, f"{name} has {len(listed)} items for {count} prompts")
    return listed


def make_requests(
    validator: RequestValidator,
    seeds: Iterator[int],
    prompts: Sequence[Any],
    read: Callable[[Any], TokenizedPrompt],
    params: Any,
    priority: Any,
) -> list[PromptRequest]:
    """Tokenises each prompt with `read`, and validates it. An error gives the index of the first bad prompt."""
    count = len(prompts)
    requests = []
    params_per_prompt = (
        _one_per_prompt("sampling_params", params, count) if isinstance(params, list | tuple) else [params] * count
    )
    priorities = [0] * count if priority is None else _one_per_prompt("priority", priority, count)
    validated: dict[int, ValidatedParams] = {}  # by identity, so that prompts share one validation and one mask
    for index, seed in zip(range(count), seeds, strict=False):
        try:
            field, text, tokens, salt = read(prompts[index])
            prompt_params = params_per_prompt[index]
            if id(prompt_params) not in validated:
                validated[id(prompt_params)] = validator.check(prompt_params)
            request = validator.request(
                tokens,
                validated[id(prompt_params)],
                spare_seed=seed,
                priority=priorities[index],
                cache_salt=salt,
                prompt_field=field,
            )
        except InvalidRequestError as error:
            raise InvalidRequestError(error.field, f"prompt {index}: {error}") from None
        requests.append(PromptRequest(request, text))
    return requests
