"""Turns the arguments of a Python call into validated requests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.types import DetokenizerFactory, Request
from jax_engine.core.request.validator import RequestValidator, ValidatedParams
from jax_engine.text.chat import ChatEncoder
from jax_engine.text.conversation import Conversation, NamedTool, ToolChoice
from jax_engine.text.prompt import PromptEncoder


class TokensPrompt(TypedDict):
    """A prompt that is already tokenised, as in vLLM."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


Prompt = str | TokensPrompt | Mapping[str, Any]


class TokenizedPrompt(NamedTuple):
    """A prompt as token ids, and its sampling parameters. Neither has been validated."""

    field: str  # what an error calls it
    text: str | None
    tokens: object
    params: Any
    cache_salt: object = None
    detokenizer: DetokenizerFactory | None = None  # a chat's


class PromptRequest(NamedTuple):
    """A validated request, with its prompt's text for the result."""

    request: Request
    text: str | None


def listed_prompts(prompts: object) -> list[object]:
    return [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts, checks.INT64_MAX)


def read_prompt(encoder: PromptEncoder, prompt: object, params: object) -> TokenizedPrompt:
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
        return TokenizedPrompt("prompt_token_ids", text, ids, params, salt)
    if text is None:
        raise InvalidRequestError("prompt", "prompt and prompt_token_ids cannot both be None")
    return TokenizedPrompt("prompt", text, encoder.encode(text, "prompt", add_special_tokens=True), params, salt)


def read_tool_choice(choice: object) -> ToolChoice:
    match choice:
        case "auto" | "none" | "required":
            return cast(ToolChoice, choice)
        case {"function": {"name": str(name)}}:
            return NamedTool(name)
    forms = "'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}"
    raise InvalidRequestError("tool_choice", f"tool_choice must be {forms}, not {checks.shown(choice)}")


def read_chat(
    chats: ChatEncoder, encoder: PromptEncoder, conversation: Conversation, params: object
) -> TokenizedPrompt:
    if not isinstance(params, SamplingParams):
        message = f"sampling_params must be a SamplingParams, not {checks.shown(params)}"
        raise InvalidRequestError("sampling_params", message)
    if conversation.must_call_tool and params.structured_outputs:
        message = "structured_outputs cannot be used with a tool_choice that forces a call"
        raise InvalidRequestError("structured_outputs", message)
    chat = chats.prepare(conversation, params)
    tokens = encoder.encode(chat.prompt, "messages", add_special_tokens=False)
    return TokenizedPrompt("messages", chat.prompt.text, tokens, chat.params, detokenizer=chat.detokenizer)


def _one_per_prompt(name: str, values: Any, count: int) -> list[Any]:
    listed = checks.items(name, values, checks.INT64_MAX)
    if len(listed) != count:
        raise InvalidRequestError(name, f"{name} has {len(listed)} items for {count} prompts")
    return listed


def make_requests(
    validator: RequestValidator,
    seeds: Iterator[int],
    prompts: Sequence[Any],
    read: Callable[[Any, Any], TokenizedPrompt],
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
    # By identity, so that prompts share one validation and one mask. An entry keeps its key's object alive.
    validated: dict[int, tuple[object, ValidatedParams]] = {}
    for index, seed in zip(range(count), seeds, strict=False):
        try:
            prompt = read(prompts[index], params_per_prompt[index])
            if id(prompt.params) not in validated:
                validated[id(prompt.params)] = (prompt.params, validator.check(prompt.params))
            request = validator.request(
                prompt.tokens,
                validated[id(prompt.params)][1],
                spare_seed=seed,
                priority=priorities[index],
                cache_salt=prompt.cache_salt,
                prompt_field=prompt.field,
                detokenizer=prompt.detokenizer,
            )
        except InvalidRequestError as error:
            raise InvalidRequestError(error.field, f"prompt {index}: {error}") from None
        requests.append(PromptRequest(request, prompt.text))
    return requests
