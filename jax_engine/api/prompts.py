"""Turns the arguments of a Python call into validated requests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.images import Image
from jax_engine.core.request.sampling import SamplingParams, checked_params, kept_prompt_tokens
from jax_engine.core.request.types import Adapter, DetokenizerFactory, Request
from jax_engine.core.request.validator import RequestValidator, ValidatedParams
from jax_engine.media.reader import ImageSource
from jax_engine.text.prompt import PromptEncoder


class TokensPrompt(TypedDict):
    """A prompt that is already tokenised, as in vLLM."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]


Prompt = str | TokensPrompt | Mapping[str, Any]


class TokenizedPrompt(NamedTuple):
    """A prompt as token ids, and its sampling parameters. Neither has been validated."""

    field: str  # what an error calls it
    text: str | None
    tokens: object
    params: Any
    cache_salt: object = None
    detokenizer: DetokenizerFactory | None = None  # a chat's
    structure_field: str = ""  # what an error calls the grammar, if a chat built it from other arguments
    images: Sequence[Image] = ()


class PromptRequest(NamedTuple):
    """A validated request, with its prompt's text for the result."""

    request: Request
    text: str | None


class Tokenization(NamedTuple):
    """What a call's `tokenization_kwargs` ask for. None means the default."""

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: object = None

    def keep(self, params: SamplingParams, encoder: PromptEncoder) -> int | None:
        """How many of a prompt's last tokens to keep. Older vLLM has the option in the parameters, and newer here."""
        asked = self.truncate_prompt_tokens if params.truncate_prompt_tokens is None else params.truncate_prompt_tokens
        return kept_prompt_tokens(asked, encoder.limit.max_model_len)


def read_tokenization(keywords: object) -> Tokenization:
    if not isinstance(keywords, Mapping | None):
        message = f"tokenization_kwargs must be a dict, not {checks.shown(keywords)}"
        raise InvalidRequestError("tokenization_kwargs", message)
    rest = {name: value for name, value in (keywords or {}).items() if value is not None}
    keep = rest.pop("truncate_prompt_tokens", None)
    if rest.get("truncation") in (True, "longest_first"):
        del rest["truncation"]
        keep = rest.pop("max_length", -1)
    if (add_special_tokens := rest.pop("add_special_tokens", None)) is not None:
        checks.flag("add_special_tokens", add_special_tokens)
    for name, value in rest.items():
        if (name, value) not in [("truncation_side", "left"), ("truncation", False), ("padding", False)]:
            raise InvalidRequestError(
                str(name), f"{name}={checks.shown(value)} in tokenization_kwargs is not supported"
            )
    return Tokenization(add_special_tokens, keep)


def listed_prompts(prompts: object) -> list[object]:
    return [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts, checks.INT64_MAX)


class PromptParts(NamedTuple):
    """What a prompt holds. It has a text or ids, and the ids overrule the text."""

    text: str | None
    ids: object
    salt: object


def prompt_parts(prompt: object) -> PromptParts:
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(fields, Mapping) or not fields.keys() & {"prompt", "prompt_token_ids"}:
        raise InvalidRequestError(
            "prompt", f"a prompt is a string or a dict with prompt_token_ids, not {checks.shown(prompt)}"
        )
    if unknown := [key for key in fields if key not in ("prompt", "prompt_token_ids", "cache_salt")]:
        raise InvalidRequestError(str(unknown[0]), f"{checks.shown(unknown[0])} in a prompt is not supported")
    text = fields.get("prompt")
    ids = fields.get("prompt_token_ids")
    if text is not None and not isinstance(text, str):
        raise InvalidRequestError("prompt", f"prompt must be a string, not {checks.shown(text)}")
    if text is None and ids is None:
        raise InvalidRequestError("prompt", "prompt and prompt_token_ids cannot both be None")
    return PromptParts(text, ids, fields.get("cache_salt"))


def _image_sources(data: object) -> list[ImageSource]:
    """Reads a prompt's multi_modal_data, whose image is one image, a list, or an array with one more axis."""
    if not isinstance(data, Mapping | None):
        raise InvalidRequestError("multi_modal_data", f"multi_modal_data must be a dict, not {checks.shown(data)}")
    given = {kind: value for kind, value in (data or {}).items() if value is not None}
    images = given.pop("image", [])
    for kind, value in given.items():
        if not isinstance(value, list | tuple) or value:
            field = f"multi_modal_data.{kind}"
            raise InvalidRequestError(field, f"{field} is not supported; only multi_modal_data.image is")
    if isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4:
        return [ImageSource(image, f"multi_modal_data.image[{index}]") for index, image in enumerate(images)]
    return [ImageSource(images, "multi_modal_data.image")]


def read_prompt(encoder: PromptEncoder, tokenization: Tokenization, prompt: object, params: object) -> TokenizedPrompt:
    sources = []
    if isinstance(prompt, Mapping) and "multi_modal_data" in prompt:
        prompt = dict(prompt)
        sources = _image_sources(prompt.pop("multi_modal_data"))
        if sources:  # Caches know an image by its content, so its id adds nothing, and cannot stand in for it.
            prompt.pop("multi_modal_uuids", None)
        if prompt.pop("mm_processor_kwargs", None):
            message = "mm_processor_kwargs in a prompt is not supported; pass it to LLM(), for every prompt"
            raise InvalidRequestError("mm_processor_kwargs", message)
    text, ids, salt = prompt_parts(prompt)
    keep = tokenization.keep(checked_params(params), encoder)
    if ids is not None and not (keep or sources):
        return TokenizedPrompt("prompt_token_ids", text, ids, params, salt)
    pending = encoder.images.open(sources)
    if ids is not None:
        field = "prompt_token_ids"
        listed: list[Any] = checks.items(field, ids, checks.INT64_MAX)
        tokens = encoder.encode(listed, field, False, keep, pending)
    else:
        assert text is not None
        field = "prompt"
        tokens = encoder.encode(text, field, tokenization.add_special_tokens is not False, keep, pending)
    return TokenizedPrompt(field, text, tokens, params, salt, images=encoder.images.load(pending, tokens, salt=salt))


def make_requests(
    validator: RequestValidator,
    seeds: Iterator[int],
    prompts: Sequence[Any],
    read: Callable[[Any, Any], TokenizedPrompt],
    params: Any,
    priority: Any,
    adapters: Sequence[Adapter | None],
) -> list[PromptRequest]:
    """Tokenises each prompt with `read`, and validates it. An error gives the index of the first bad prompt."""
    count = len(prompts)
    requests = []
    params_per_prompt = checks.one_per_prompt("sampling_params", params, count)
    listed_priorities = 0 if priority is None else checks.items("priority", priority, checks.INT64_MAX)
    priorities = checks.one_per_prompt("priority", listed_priorities, count)
    # By identity, so that prompts share one validation and one mask. An entry keeps its key's object alive.
    validated: dict[int, tuple[object, ValidatedParams]] = {}
    for index, seed in zip(range(count), seeds, strict=False):
        structure_field = ""
        try:
            prompt = read(prompts[index], params_per_prompt[index])
            structure_field = prompt.structure_field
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
                adapter=adapters[index],
                images=prompt.images,
            )
        except InvalidRequestError as error:
            is_built = structure_field and error.field == "structured_outputs.grammar"
            named = error.renamed(structure_field) if is_built else error
            raise InvalidRequestError(named.field, f"prompt {index}: {named}") from None
        requests.append(PromptRequest(request, prompt.text))
    return requests
