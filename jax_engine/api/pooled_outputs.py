"""`LLM.embed` and `LLM.score`: how their arguments are read, and their results, under vLLM's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from jax_engine.api.embedding import EmbeddingCall, Origin, PoolingParams, embedding_call, pooler_of, score_call
from jax_engine.api.instance import ModelInstance
from jax_engine.api.prompts import listed_prompts, prompt_parts, read_tokenization
from jax_engine.api.streams import pool
from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class ScoringOutput:
    score: float


@dataclass(repr=False)
class _PooledOutput:
    request_id: str
    outputs: Any
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True

    def __repr__(self) -> str:
        values = f"request_id={self.request_id!r}, outputs={self.outputs!r}"
        return f"{type(self).__name__}({values}, prompt_token_ids={checks.shown(self.prompt_token_ids)})"


class EmbeddingRequestOutput(_PooledOutput):
    """The result of one prompt of `embed`."""

    outputs: EmbeddingOutput


class ScoringRequestOutput(_PooledOutput):
    """The result of one pair of `score`."""

    outputs: ScoringOutput


def _merged(params: object, truncate_prompt_tokens: object, tokenization_kwargs: object) -> Any:
    """vLLM has had truncation in the params, as an argument of its own, and in `tokenization_kwargs`."""
    params = PoolingParams() if params is None else params
    if not isinstance(params, PoolingParams):
        return params  # The call refuses it.
    changes: dict[str, Any] = {}
    if isinstance(tokenization_kwargs, Mapping):
        tokenization_kwargs = dict(tokenization_kwargs)
        changes["truncation_side"] = tokenization_kwargs.pop("truncation_side", None)
    changes |= read_tokenization(tokenization_kwargs)._asdict()
    for keep in (truncate_prompt_tokens, params.truncate_prompt_tokens):
        if keep is not None:
            changes["truncate_prompt_tokens"] = keep
    return replace(params, **{name: value for name, value in changes.items() if value is not None})


def _run(instance: ModelInstance, requests: Sequence[Request], use_tqdm: bool) -> tuple[list[Update], list[np.ndarray]]:
    """Returns each request's update, and its pooled states. If any request fails, so does the call."""
    updates = pool(instance, requests, use_tqdm)
    states = []
    for index, update in enumerate(updates):
        if update.pooled is None:
            raise RuntimeError(f"prompt {index} has no result: {update.stop_reason or update.finish_reason}")
        states.append(update.pooled)
    return updates, states


def embed(
    instance: ModelInstance,
    prompts: object,
    params: object,
    truncate_prompt_tokens: object,
    tokenization_kwargs: object,
    lora_request: object,
    use_tqdm: bool,
) -> list[EmbeddingRequestOutput]:
    pooler_of(instance)
    parts = [prompt_parts(prompt) for prompt in listed_prompts(prompts)]
    inputs = [part.text if part.ids is None else part.ids for part in parts]
    adapters = instance.adapters.for_prompts(lora_request, len(parts))
    origins = [Origin(cache_salt=part.salt, adapter=adapter) for part, adapter in zip(parts, adapters, strict=True)]
    each_params = checks.one_per_prompt("pooling_params", params, len(parts))
    calls: list[EmbeddingCall] = []  # for each prompt
    requests: list[Request] = []
    for _, alike in groupby(each_params, id):  # Neighbours with the same params are tokenised together.
        run = slice(len(calls), len(calls) + len(list(alike)))
        merged = _merged(each_params[run.start], truncate_prompt_tokens, tokenization_kwargs)
        try:
            call = embedding_call(instance, inputs[run], merged, origins[run], "prompt")
        except InvalidRequestError as error:
            if isinstance(params, list | tuple):
                error.add_note(f"Items are counted from prompt {run.start}.")
            raise
        calls += [call] * len(call.requests)
        requests += call.requests
    updates, states = _run(instance, requests, use_tqdm)
    return [
        EmbeddingRequestOutput(
            request_id=str(update.request_id),
            outputs=EmbeddingOutput(call.embedding(pooled).tolist()),
            prompt_token_ids=list(request.prompt),
            num_cached_tokens=update.cached_tokens,
        )
        for call, request, update, pooled in zip(calls, requests, updates, states, strict=True)
    ]


def score(
    instance: ModelInstance,
    queries: object,
    documents: object,
    params: object,
    truncate_prompt_tokens: object,
    tokenization_kwargs: object,
    lora_request: object,
    use_tqdm: bool,
) -> list[ScoringRequestOutput]:
    pooler_of(instance)
    if isinstance(lora_request, list | tuple):
        raise InvalidRequestError("lora_request", "score takes one lora_request for all of its pairs, not a list")
    (adapter,) = instance.adapters.for_prompts(lora_request, 1)
    merged = _merged(params, truncate_prompt_tokens, tokenization_kwargs)
    call = score_call(instance, queries, documents, merged, Origin(adapter=adapter))
    updates, states = _run(instance, call.requests, use_tqdm)
    return [
        ScoringRequestOutput(
            request_id=str(updates[pair[-1]].request_id),
            outputs=ScoringOutput(value),
            prompt_token_ids=call.prompt_token_ids(index),
            num_cached_tokens=sum(updates[request].cached_tokens for request in pair),
        )
        for index, (pair, value) in enumerate(zip(call.pairs, call.scores(states), strict=True))
    ]
