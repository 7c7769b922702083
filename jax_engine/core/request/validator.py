"""Every entry point builds its requests here, and the engine accepts nothing else."""

import secrets
from collections.abc import Hashable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from jax_engine.core import checks
from jax_engine.core.cache.prefix_cache import root_key
from jax_engine.core.checks import InvalidRequestError, PromptTooLongError
from jax_engine.core.images import Crop, Image, ImageLimits
from jax_engine.core.limits import Limits
from jax_engine.core.request.crops import NO_CROPS, PromptCrops
from jax_engine.core.request.pooling import Pooling
from jax_engine.core.request.sampling import NO_SEED, Sampling, SamplingParams, check_sampling
from jax_engine.core.request.structure import Structure, check_bad_words, check_structure
from jax_engine.core.request.types import Adapter, ConstraintCompiler, ConstraintFactory, DetokenizerFactory, Request

MAX_SALT_LENGTH = 1024

# Who shares cached pages: a tenant's requests with the same salt or none, only those with a salt, or nobody.
CacheScope = Literal["key", "salt", "off"]


@dataclass(frozen=True, eq=False)
class ValidatedParams:
    """Validated `SamplingParams`. Many prompts can share one, so that it is checked and stored only once."""

    sampling: Sampling
    bad_words: tuple[str, ...]
    structure: Structure | None


def _salt(cache_salt: object) -> str | None:
    return None if cache_salt is None else checks.text("cache_salt", cache_salt, MAX_SALT_LENGTH)


def _priority(priority: object) -> int:
    return checks.integer("priority", priority, checks.INT64_MIN, checks.INT64_MAX)


@dataclass(frozen=True)
class RequestValidator:
    """Turns a caller's prompt and options into a `Request`, or raises `InvalidRequestError`."""

    limits: Limits
    eos_token_ids: frozenset[int]
    cache_scope: CacheScope
    detokenizer: DetokenizerFactory
    compiler: ConstraintCompiler
    longest_answer: int = checks.INT64_MAX  # An operator's limit, in tokens. A larger `max_tokens` is cut to it.

    def check(self, params: SamplingParams) -> ValidatedParams:
        sampling = check_sampling(params, self.limits, self.eos_token_ids)
        words = () if params.bad_words is None else check_bad_words(params.bad_words)
        structure = check_structure(params.structured_outputs) if sampling.is_structured else None
        if structure and params.ignore_eos:
            message = "ignore_eos cannot be used with structured_outputs, since nothing may follow the structure"
            raise InvalidRequestError("ignore_eos", message)
        if structure and not (sampling.eos_token_ids or sampling.stop_token_ids):
            message = "structured_outputs needs stop_token_ids, since this model has no end-of-sequence token"
            raise InvalidRequestError("structured_outputs", message)
        return ValidatedParams(sampling, words, structure)

    def request(
        self,
        prompt: object,
        params: SamplingParams | ValidatedParams,
        *,
        spare_seed: int,  # the seed to use if the params have none
        priority: object = 0,
        cache_salt: object = None,
        tenant: str = "",
        prompt_field: str = "prompt_token_ids",  # the name that errors give the prompt
        call: Hashable = None,  # identifies the call, whose requests may share compiled constraints
        transfers: bool = False,  # whether its prompt's pages go to another worker, or come from one
        detokenizer: DetokenizerFactory | None = None,  # a chat's, in place of the plain one
        adapter: Adapter | None = None,
        images: Sequence[Image] = (),  # The prompt has an image token for each of their crops' tokens.
    ) -> Request:
        """Builds a request. One that is not refused fits in the pool by itself, so it can always finish."""
        self.require_task(pools=False)
        length = self.limits.max_model_len
        tokens = self._tokens(prompt, prompt_field, length - 1, "which leaves no room for an answer after")
        crops = NO_CROPS
        if images:
            crops = PromptCrops.of_prompt(tokens, *self._crops(images, prompt_field), prompt_field)
        validated = params if isinstance(params, ValidatedParams) else self.check(params)
        seed = spare_seed if validated.sampling.seed == NO_SEED else validated.sampling.seed
        max_tokens = min(validated.sampling.max_tokens, length - len(tokens), self.longest_answer)
        sampling = replace(validated.sampling, seed=seed, max_tokens=max_tokens)
        salt = _salt(cache_salt)
        cache_root, cache_owner = self._cache_root_and_owner(tenant, salt, adapter, sampling.n > 1 or transfers)
        return Request(
            prompt=tokens,
            sampling=sampling,
            priority=_priority(priority),
            tenant=tenant,
            cache_root=cache_root,
            cache_owner=cache_owner,
            detokenizer=(detokenizer or self.detokenizer) if sampling.detokenize else None,
            constraints=self._constraints(validated, self._constraint_owner(tenant, salt, call), len(tokens)),
            adapter=adapter,
            crops=crops,
        )

    def encoding_request(
        self, images: Sequence[Image], *, tenant: str = "", priority: object = 0, cache_salt: object = None
    ) -> Request:
        """Builds a request that ends with the features of these images' crops, end to end, as its `pooled` result."""
        crops, limits = self._crops(images, "messages")
        cache_root, cache_owner = self._cache_root_and_owner(tenant, _salt(cache_salt), None, is_needed=False)
        return Request(
            prompt=(limits.token_id,),
            sampling=self._no_sampling,
            priority=_priority(priority),
            tenant=tenant,
            cache_root=cache_root,
            cache_owner=cache_owner,
            detokenizer=None,
            crops=PromptCrops.end_to_end(crops),
            encodes_only=True,
        )

    def pooling_request(
        self,
        prompt: object,
        pooling: Pooling,
        *,
        tenant: str = "",
        priority: object = 0,
        cache_salt: object = None,
        prompt_field: str = "prompt_token_ids",
        adapter: Adapter | None = None,
    ) -> Request:
        """Builds a request for an embedding or a score. The other arguments are as in `request`."""
        self.require_task(pools=True)
        tokens = self._tokens(prompt, prompt_field, self.limits.max_model_len, "which is less than")
        if pooling.skipped >= len(tokens):
            raise InvalidRequestError(prompt_field, f"{prompt_field} has no token after the instruction to pool")
        if pooling.second_segment is not None and self.limits.token_types == 1:
            pooling = replace(pooling, second_segment=None)  # Both texts of a pair have the only type that there is.
        cache_root, cache_owner = self._cache_root_and_owner(tenant, _salt(cache_salt), adapter, is_needed=False)
        return Request(
            prompt=tokens,
            sampling=self._no_sampling,
            priority=_priority(priority),
            tenant=tenant,
            cache_root=None if self.limits.is_bidirectional else cache_root,
            cache_owner=cache_owner,
            detokenizer=None,
            adapter=adapter,
            pooling=pooling,
        )

    def require_task(self, pools: bool) -> None:
        if self.limits.pools and not pools:
            raise InvalidRequestError("model", "this model gives embeddings or scores, and does not generate text")
        if pools and not self.limits.pools:
            message = "this model generates text; for embeddings from it, start the engine with runner set to pooling"
            raise InvalidRequestError("model", message)

    @cached_property
    def _no_sampling(self) -> Sampling:
        """The scheduler takes a pooling request for one that ends at its first token."""
        return check_sampling(SamplingParams(max_tokens=1, seed=0, detokenize=False), self.limits, frozenset())

    def _tokens(self, prompt: object, field: str, most: int, excess: str) -> tuple[int, ...]:
        prompt = checks.plain(prompt)
        length = self.limits.max_model_len
        if isinstance(prompt, Sized) and len(prompt) > most:
            message = f"This model's maximum context length is {length} tokens, {excess} the {len(prompt)} in {field}"
            raise PromptTooLongError(field, message, length, len(prompt))
        tokens = checks.token_ids(field, prompt, self.limits.vocab_size, length)
        if not tokens:
            raise InvalidRequestError(field, f"{field} is empty; a prompt needs at least one token")
        return tokens

    def _crops(self, images: Sequence[Image], field: str) -> tuple[list[Crop], ImageLimits]:
        if (limits := self.limits.images) is None:
            raise InvalidRequestError(field, f"{field} has an image, and this model takes only text")
        if not (crops := [crop for image in images for crop in image.crops]):
            raise InvalidRequestError(field, f"{field} has no image to encode")
        for crop in crops:
            if not 0 < crop.tokens <= limits.most_tokens:
                message = f"{field} has an image of {crop.tokens} tokens; this engine takes 1 to {limits.most_tokens}"
                raise InvalidRequestError(field, message)
            if crop.pixels is None if crop.features is None else crop.features.shape != (crop.tokens, limits.width):
                raise InvalidRequestError(field, f"{field} has an image with no pixels, or features of another model")
        return crops, limits

    def _constraints(
        self, params: ValidatedParams, owner: Hashable, prompt_length: int
    ) -> tuple[ConstraintFactory, ...]:
        constraints = []
        if params.bad_words:
            constraints.append(self.compiler.bad_words(params.bad_words, owner, prompt_length))
        if params.structure:
            ending_ids = params.sampling.eos_token_ids | params.sampling.stop_token_ids
            constraints.append(self.compiler.grammar(params.structure, owner, prompt_length, ending_ids))
        return tuple(constraints)

    def _constraint_owner(self, tenant: str, salt: str | None, call: Hashable) -> Hashable:
        """Who may share compiled constraints. Like a cache hit, a quick compilation reveals an earlier request."""
        return (tenant, salt or call or object()) if self.cache_scope == "salt" else tenant

    def _cache_root_and_owner(
        self, tenant: str, salt: str | None, adapter: Adapter | None, is_needed: bool
    ) -> tuple[bytes | None, str]:
        if self.cache_scope == "key" or (self.cache_scope == "salt" and salt):
            return root_key(tenant, salt, adapter.digest if adapter else b""), tenant
        if not is_needed:
            return None, tenant
        # A prompt's pages reach the other choices, or another worker, through the cache. A random root keeps them from
        # every other request.
        return secrets.token_bytes(32), secrets.token_hex(16)
