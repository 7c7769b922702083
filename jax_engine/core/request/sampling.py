"""Sampling options: the `SamplingParams` that callers fill in, and the validated `Sampling` that the engine uses."""

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.limits import Limits
from jax_engine.core.plan import MAX_LOGIT_BIASES, pack_bits
from jax_engine.core.request.structure import StructuredOutputsParams

MAX_CHOICES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_TOKENS = 1024
MAX_STOP_LENGTH = 1024
NO_SEED = -1
_GREEDY_BELOW = 1e-5
_STRONGEST_REPETITION_PENALTY = 1e20  # A stronger one picks the same tokens, and could overflow float32.


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to sample, with vLLM's names and defaults. Submitting a request copies and checks it."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # keeps this many from the prompt's end; -1 keeps as many as fit

    def clone(self) -> Self:
        """A copy that shares no list or dict with this one."""
        return copy.deepcopy(self)


@dataclass(frozen=True, eq=False)
class Sampling:
    """Validated sampling options. Only `check_sampling` makes them, and their arrays are never written."""

    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    seed: int
    max_tokens: int
    min_tokens: int
    logprobs: int | None
    prompt_logprobs: int | None
    bias_ids: np.ndarray
    bias_values: np.ndarray
    allowed: np.ndarray | None  # the mask of allowed_token_ids
    allowed_early: np.ndarray | None  # the mask until min_tokens, which also bans the tokens that end the answer
    eos_token_ids: frozenset[int]
    stop_token_ids: frozenset[int]
    stop: tuple[str, ...]
    include_stop_str_in_output: bool
    detokenize: bool
    skip_special_tokens: bool
    is_structured: bool

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _optional(name: str, value: object, lowest: int, highest: int) -> int | None:
    return None if value is None else checks.integer(name, value, lowest, highest)


def kept_prompt_tokens(truncate_prompt_tokens: object, max_model_len: int) -> int | None:
    """Returns how many of a prompt's last tokens to keep. -1 leaves room for one token of the answer."""
    if truncate_prompt_tokens == -1:
        return max_model_len - 1
    return _optional("truncate_prompt_tokens", truncate_prompt_tokens, 1, max_model_len)


def checked_params(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        message = f"sampling_params must be a SamplingParams, not {checks.shown(params)}"
        raise InvalidRequestError("sampling_params", message)
    return params


def _biases(logit_bias: object, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    biases = {} if logit_bias is None else logit_bias
    if not isinstance(biases, Mapping):
        raise InvalidRequestError("logit_bias", f"logit_bias must map token ids to numbers, not {checks.shown(biases)}")
    ids = checks.token_ids("logit_bias", biases.keys(), vocab_size, MAX_LOGIT_BIASES)
    values = [checks.number("logit_bias", value, -100, 100, is_item=True) for value in biases.values()]
    return np.array(ids, np.int32), np.array(values, np.float32)


def _stop_strings(params: SamplingParams) -> tuple[str, ...]:
    if params.stop is None:
        return ()
    listed = [params.stop] if isinstance(params.stop, str) else checks.items("stop", params.stop, MAX_STOP_STRINGS)
    stops = tuple(checks.text("stop", stop, MAX_STOP_LENGTH, is_item=True) for stop in listed)
    if stops and not params.detokenize:
        raise InvalidRequestError("stop", "stop strings need detokenize=True")
    return stops


def _masks(
    allowed_token_ids: object, min_tokens: int, ending_ids: frozenset[int], limits: Limits
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Returns `Sampling.allowed` and `Sampling.allowed_early`."""
    allowed = None
    if allowed_token_ids is not None:
        ids = checks.token_ids("allowed_token_ids", allowed_token_ids, limits.vocab_size, 2 * limits.vocab_size)
        allowed = pack_bits(ids, limits.vocab_size) & limits.token_bits
        if not allowed.any():
            message = "allowed_token_ids must hold at least one id that the tokenizer has"
            raise InvalidRequestError("allowed_token_ids", message)
    if not min_tokens:
        return allowed, allowed
    early = (limits.token_bits if allowed is None else allowed) & ~pack_bits(ending_ids, limits.vocab_size)
    if not early.any():
        message = "min_tokens cannot be reached, since every token in allowed_token_ids ends the answer"
        raise InvalidRequestError("min_tokens", message)
    return allowed, early


def check_sampling(params: SamplingParams, limits: Limits, eos_token_ids: frozenset[int]) -> Sampling:
    """The result suits any prompt, so its `max_tokens` is not yet cut to the context and its seed may be `NO_SEED`."""
    checked_params(params)
    kept_prompt_tokens(params.truncate_prompt_tokens, limits.max_model_len)  # The tokeniser's caller applies it.
    temperature = checks.number("temperature", params.temperature, 0, 2)
    top_p = checks.number("top_p", params.top_p, 0, 1)
    greedy = temperature < _GREEDY_BELOW or top_p == 0
    top_k = checks.integer("top_k", params.top_k, -1, checks.INT64_MAX)
    min_p = checks.number("min_p", params.min_p, 0, 1)
    repetition = checks.number("repetition_penalty", params.repetition_penalty, 0, sys.float_info.max, above=True)
    seed = _optional("seed", params.seed, checks.INT64_MIN, checks.INT64_MAX)
    max_tokens = _optional("max_tokens", params.max_tokens, 1, checks.INT64_MAX) or checks.INT64_MAX
    min_tokens = checks.integer("min_tokens", params.min_tokens, 0, max_tokens)
    bias_ids, bias_values = _biases(params.logit_bias, limits.vocab_size)
    stop_token_ids = () if params.stop_token_ids is None else params.stop_token_ids
    stop_ids = frozenset(checks.token_ids("stop_token_ids", stop_token_ids, limits.vocab_size, MAX_STOP_TOKENS))
    eos_ids = frozenset() if checks.flag("ignore_eos", params.ignore_eos) else eos_token_ids
    allowed, allowed_early = _masks(params.allowed_token_ids, min_tokens, eos_ids | stop_ids, limits)
    return Sampling(
        n=checks.integer("n", params.n, 1, MAX_CHOICES),
        temperature=0.0 if greedy else temperature,
        top_p=1.0 if greedy else top_p,
        top_k=top_k if not greedy and 0 < top_k < limits.vocab_size else 0,
        min_p=0.0 if greedy else min_p,
        presence_penalty=checks.number("presence_penalty", params.presence_penalty, -2, 2),
        frequency_penalty=checks.number("frequency_penalty", params.frequency_penalty, -2, 2),
        repetition_penalty=min(max(repetition, 1 / _STRONGEST_REPETITION_PENALTY), _STRONGEST_REPETITION_PENALTY),
        seed=NO_SEED if seed is None else seed,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        logprobs=_optional("logprobs", params.logprobs, 0, limits.max_logprobs),
        prompt_logprobs=_optional("prompt_logprobs", params.prompt_logprobs, 0, limits.max_logprobs),
        bias_ids=bias_ids,
        bias_values=bias_values,
        allowed=allowed,
        allowed_early=allowed_early,
        eos_token_ids=eos_ids,
        stop_token_ids=stop_ids,
        include_stop_str_in_output=checks.flag("include_stop_str_in_output", params.include_stop_str_in_output),
        detokenize=checks.flag("detokenize", params.detokenize),
        skip_special_tokens=checks.flag("skip_special_tokens", params.skip_special_tokens),
        stop=_stop_strings(params),
        is_structured=params.structured_outputs is not None,
    )
