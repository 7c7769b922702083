"""From the arguments of a Python call to checked requests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.types import Request
from jax_engine.core.request.validator import RequestValidator, ValidatedParams
from jax_engine.text.chat_template import ChatInput
from jax_engine.text.prompt import PromptEncoder


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


Prompt = str | TokensPrompt | Mapping[str, Any]


class TokenizedPrompt(NamedTuple):
    """A prompt as token ids, which have not been checked."""

    field: str  # what an error calls it
    text: str | None
    tokens: object
    cache_salt: object = None


class PromptRequest(NamedTuple):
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
    text, ids, salt = fields.get("prompt"), fields.get("prompt_token_ids"), fields.get("cache_salt")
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


def _one_each(name: str, values: Any, count: int) -> list[Any]:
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
    """A refusal names the first bad prompt."""
    count, asked = len(prompts), []
    each_params = _one_each("sampling_params", params, count) if isinstance(params, list | tuple) else [params] * count
    priorities = [0] * count if priority is None else _one_each("priority", priority, count)
    checked: dict[int, ValidatedParams] = {}  # by identity, so that prompts share one check and one mask
    for index, seed in zip(range(count), seeds, strict=False):
        try:
            field, text, tokens, salt = read(prompts[index])
            own = each_params[index]
            if id(own) not in checked:
                checked[id(own)] = validator.check(own)
            request = validator.request(
                tokens,
                checked[id(own)],
                spare_seed=seed,
                priority=priorities[index],
                cache_salt=salt,
                prompt_field=field,
            )
        except InvalidRequestError as error:
            raise InvalidRequestError(error.field, f"prompt {index}: {error}") from None
        asked.append(PromptRequest(request, text))
    return asked
