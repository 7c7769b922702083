"""Builds the validated requests of a call for embeddings or scores, and finishes their results.

Every entry point uses these: Python, HTTP, gRPC and batch lines.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jax_engine.api.pooler import Pooler, unit_vector
from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.core.request.pooling import Pooling
from jax_engine.core.request.types import Adapter, Request
from jax_engine.text.passages import Passage, PassageEncoder

if TYPE_CHECKING:
    from jax_engine.api.instance import ModelInstance


@dataclass(kw_only=True)
class PoolingParams:
    """The options of an embedding or a score. None leaves each to the model."""

    dimensions: int | None = None  # The embedding is cut to so many, before it is normalised.
    use_activation: bool | None = None  # whether an embedding is normalised, or a score passes its activation
    normalize: bool | None = None  # vLLM's older name for `use_activation`
    truncate_prompt_tokens: int | None = None  # A longer text is cut to so many tokens. -1 is all that the model takes.
    truncation_side: str | None = None  # the end that is cut, "right" or "left"
    add_special_tokens: bool = True
    prompt_name: str | None = None  # one of the model's instructions, to put before each text or query; "" is none


@dataclass(frozen=True)
class Origin:
    """Whose a call is, and how it is to run. The validator checks these."""

    tenant: str = ""
    priority: object = 0
    cache_salt: object = None
    adapter: Adapter | None = None


class _Options(NamedTuple):
    """Validated `PoolingParams`."""

    encoder: PassageEncoder
    instruction: str
    dimensions: int | None
    use_activation: bool


@dataclass(frozen=True)
class EmbeddingCall:
    """A request for each text, and what turns a request's pooled states into its embedding."""

    requests: list[Request]
    _instance: "ModelInstance" = field(repr=False)
    _pooler: Pooler = field(repr=False)
    _options: _Options = field(repr=False)

    def another_request(self, text: str, origin: Origin, prompt_field: str) -> Request:
        """A request with this call's options, which are not checked again. It is not added to `requests`."""
        return _embedding_requests(self._instance, [text], self._options, prompt_field, [origin])[0]

    def embedding(self, pooled: np.ndarray) -> np.ndarray:
        """Takes a request's `Update.pooled`, and returns float32."""
        return self._pooler.embedding(pooled, self._options.dimensions, self._options.use_activation)


@dataclass(frozen=True)
class ScoreCall:
    """The requests that score some pairs. A cross-encoder has one for each pair, and an embedder one for each text."""

    requests: list[Request]
    pairs: list[tuple[int, ...]]  # the indices of each pair's requests
    _pooler: Pooler = field(repr=False)
    _options: _Options = field(repr=False)

    def scores(self, pooled: Sequence[np.ndarray]) -> list[float]:
        """Takes every request's `Update.pooled`, in their order, and returns a score for each pair."""
        if self._pooler.task == "score":
            return [self._pooler.score(states, self._options.use_activation) for states in pooled]
        vectors = [unit_vector(self._pooler.embedding(states, self._options.dimensions, False)) for states in pooled]
        return [float((vectors[query] * vectors[document]).sum().clip(-1, 1)) for query, document in self.pairs]

    def prompt_token_ids(self, pair: int) -> list[int]:
        return [token for index in self.pairs[pair] for token in self.requests[index].prompt]


def pooler_of(instance: "ModelInstance") -> Pooler:
    """Refuses a model that generates."""
    instance.validator.require_task(pools=True)
    assert instance.pooler
    return instance.pooler


def _instruction(pooler: Pooler, name: object) -> str:
    prompts = pooler.pipeline.prompts
    if name is None:
        return pooler.pipeline.default_prompt
    if not isinstance(name, str) or (name and name not in prompts):
        known = f"these are: {', '.join(prompts)}" if prompts else "it has none"
        raise InvalidRequestError("prompt_name", f"prompt_name {checks.shown(name)} is not this model's; {known}")
    return prompts.get(name, "")


def _check_params(instance: "ModelInstance", params: object) -> _Options:
    pooler = pooler_of(instance)
    if not isinstance(params, PoolingParams):
        raise InvalidRequestError("pooling_params", f"pooling_params must be PoolingParams, not {checks.shown(params)}")
    length = instance.limits.max_model_len
    keep = params.truncate_prompt_tokens
    if keep is not None:
        keep = length if keep == -1 else checks.integer("truncate_prompt_tokens", keep, 1, length)
    side: Any = instance.tokenizer.truncation_side if params.truncation_side is None else params.truncation_side
    if side not in ("left", "right"):
        raise InvalidRequestError("truncation_side", f"truncation_side must be left or right, not {checks.shown(side)}")
    named = {"use_activation": params.use_activation, "normalize": params.normalize}
    flags = {checks.flag(name, value) for name, value in named.items() if value is not None}
    if len(flags) > 1:
        raise InvalidRequestError("normalize", "normalize is another name for use_activation, and the two differ")
    add_special_tokens = checks.flag("add_special_tokens", params.add_special_tokens)
    if pooler.task == "score" and not add_special_tokens:
        raise InvalidRequestError("add_special_tokens", "add_special_tokens must be true for a cross-encoder")
    return _Options(
        encoder=PassageEncoder(instance.tokenizer, length, keep, side, add_special_tokens),
        instruction=_instruction(pooler, params.prompt_name),
        dimensions=pooler.check_dimensions(params.dimensions),
        use_activation=flags.pop() if flags else pooler.use_activation,
    )


@contextmanager
def _naming_the_last(requests: list[Request], count: int) -> Iterator[None]:
    """Among several texts, an error says which one it is about: the one after those that have their requests."""
    try:
        yield
    except InvalidRequestError as error:
        if count > 1:
            error.message = f"item {len(requests)}: {error.message}"
            error.args = (error.field, error.message)
        raise


def _request(instance: "ModelInstance", tokens: object, pooling: Pooling, field: str, origin: Origin) -> Request:
    pause()
    return instance.validator.pooling_request(tokens, pooling, prompt_field=field, **vars(origin))


def _embedding_requests(
    instance: "ModelInstance", inputs: Sequence[object], options: _Options, field: str, origins: Sequence[Origin]
) -> list[Request]:
    pipeline = pooler_of(instance).pipeline
    encoder = options.encoder
    instruction = options.instruction
    skipped = encoder.instruction_length(instruction) if instruction and not pipeline.pools_prompt else 0
    passages = encoder.passages([instruction + text for text in inputs if isinstance(text, str)], field)
    requests: list[Request] = []
    with _naming_the_last(requests, len(inputs)):
        for text, origin in zip(inputs, origins, strict=True):
            if isinstance(text, str):
                tokens = encoder.single(next(passages), field)
                pooling = Pooling(pipeline.mode, skipped)
            else:
                listed: list[Any] = checks.items(field, text, checks.INT64_MAX)
                tokens = encoder.truncated(listed)
                pooling = Pooling(pipeline.mode)
            requests.append(_request(instance, tokens, pooling, field, origin))
    return requests


def _origins(origin: Origin | Sequence[Origin] | None, count: int) -> list[Origin]:
    return checks.one_per_prompt("origin", Origin() if origin is None else origin, count)


def embedding_call(
    instance: "ModelInstance",
    inputs: Sequence[object],
    params: PoolingParams,
    origin: Origin | Sequence[Origin] | None = None,
    field: str = "input",
) -> EmbeddingCall:
    """Each of `inputs` is a text, or token ids, which get no instruction and no special tokens.

    `field` is what an error calls them.
    """
    pooler = pooler_of(instance)
    if pooler.task == "score":
        raise InvalidRequestError("model", "this model is a cross-encoder, which scores pairs and gives no embeddings")
    options = _check_params(instance, params)
    requests = _embedding_requests(instance, inputs, options, field, _origins(origin, len(inputs)))
    return EmbeddingCall(requests, instance, pooler, options)


def _texts(field: str, given: object) -> list[str]:
    listed = [given] if isinstance(given, str | Mapping) else checks.items(field, given, checks.INT64_MAX)
    texts = [item["prompt"] if isinstance(item, Mapping) and item.keys() == {"prompt"} else item for item in listed]
    if others := [text for text in texts if not isinstance(text, str)]:
        raise InvalidRequestError(
            field, f"{field} must be a string or a list of strings, not {checks.shown(others[0])}"
        )
    return [str(text) for text in texts]


def _pair_requests(
    instance: "ModelInstance",
    queries: Sequence[str],
    documents: Sequence[str],
    options: _Options,
    fields: tuple[str, str],
    origin: Origin,
) -> list[Request]:
    encoder = options.encoder
    firsts = encoder.passages([options.instruction + query for query in queries], fields[0])
    first = Passage([])
    requests: list[Request] = []
    with _naming_the_last(requests, len(documents)):
        for second in encoder.passages(documents, fields[1]):
            first = next(firsts, first)  # A single query serves every document.
            tokens, second_segment = encoder.pair(first, second, fields[1])
            pooling = Pooling("first", second_segment=second_segment)
            requests.append(_request(instance, tokens, pooling, fields[1], origin))
    return requests


def score_call(
    instance: "ModelInstance",
    queries: object,
    documents: object,
    params: PoolingParams,
    origin: Origin | None = None,
    fields: tuple[str, str] = ("queries", "documents"),
) -> ScoreCall:
    """Each side is a text or a list. One query is paired with every document, and several each with its own."""
    pooler = pooler_of(instance)
    options = _check_params(instance, params)
    origin = origin or Origin()
    firsts = _texts(fields[0], queries)
    seconds = _texts(fields[1], documents)
    if len(firsts) not in (1, len(seconds)):
        message = (
            f"{fields[0]} has {len(firsts)} texts for the {len(seconds)} in {fields[1]}; give one, or one for each"
        )
        raise InvalidRequestError(fields[0], message)
    if not seconds:
        return ScoreCall([], [], pooler, options)
    if pooler.task == "score":
        requests = _pair_requests(instance, firsts, seconds, options, fields, origin)
        return ScoreCall(requests, [(index,) for index in range(len(requests))], pooler, options)
    of_documents = options._replace(instruction=pooler.pipeline.default_prompt)
    requests = _embedding_requests(instance, firsts, options, fields[0], [origin] * len(firsts))
    requests += _embedding_requests(instance, seconds, of_documents, fields[1], [origin] * len(seconds))
    pairs: list[tuple[int, ...]] = [(index % len(firsts), len(firsts) + index) for index in range(len(seconds))]
    return ScoreCall(requests, pairs, pooler, options)
