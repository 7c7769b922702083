"""Tokenises and validates a transport's raw requests. Both may be slow, so they run on worker threads."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import islice

from jax_engine.api.embedding import Origin, pooler_of
from jax_engine.api.instance import ModelInstance
from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.images import Crop, Image
from jax_engine.core.pacing import pause
from jax_engine.core.request.sampling import SamplingParams, kept_prompt_tokens
from jax_engine.core.request.structure import STRUCTURE_KINDS
from jax_engine.core.request.types import Adapter, DetokenizerFactory, Request
from jax_engine.core.request.validator import ValidatedParams
from jax_engine.core.updates import Update
from jax_engine.media.reader import PendingImage
from jax_engine.serve.cost import CostEstimate, check_image_cost, check_pooling_cost, pending_bytes
from jax_engine.serve.errors import RequestFailedError, UnknownModelError
from jax_engine.serve.handover.params import read_transfer_params
from jax_engine.text.chat import ChatEncoder, ChatSettings
from jax_engine.text.chat_template import RenderedChat
from jax_engine.text.prompt import Prompt

_STRUCTURE_FIELDS = ("structured_outputs", *(f"structured_outputs.{kind}" for kind in STRUCTURE_KINDS))


@dataclass(frozen=True, kw_only=True)
class RawRequest:
    """A request before it is tokenised and validated. The raw requests of one call differ only in their prompts."""

    prompt: Prompt
    params: SamplingParams
    model: str | None = None  # one of the served names, or an adapter's
    prompt_field: str = "prompt"  # what errors call the prompt, in the caller's protocol
    structure_field: str = ""  # what errors call structured_outputs, if the transport built it from other fields
    add_special_tokens: bool = True
    detokenizer: DetokenizerFactory | None = None  # a chat's, which parses the answer
    truncate_prompt_tokens: int | None = None  # keeps this many from the end; -1 keeps as many as fit
    priority: int = 0
    cache_salt: str | None = None
    bypass_cache: bool = False
    kv_transfer_params: object = None
    streamed: bool = False  # The answers are sent as they come, and not kept.
    repeats_prompt: bool = False  # Each choice's reply has the prompt's text or ids.
    echoed_characters: int = 0  # of other text that each choice repeats

    def salt(self) -> str | None:
        return secrets.token_hex(16) if self.bypass_cache else self.cache_salt

    def rename_error_field(self, error: InvalidRequestError) -> InvalidRequestError:
        """Makes an error about a structure that the transport built name the fields that the caller sent."""
        is_built = self.structure_field and error.field in _STRUCTURE_FIELDS
        return error.renamed(self.structure_field) if is_built else error

    def failure(self, last: Update) -> Exception:
        """The exception for a choice that the engine ended with an error."""
        return self.rename_error_field(last.refusal) if last.refusal else RequestFailedError(last.stop_reason)


@dataclass(frozen=True, kw_only=True)
class RawPoolingRequest(RawRequest):
    """A whole call for embeddings or scores, whose texts are tokenised together. It samples nothing."""

    prompts: Sequence[Sequence[object]]  # what each request will hold: a text, token ids, or the two texts of a pair
    build: Callable[[Origin], Sequence[Request]]  # It tokenises and validates them.
    prompt: Prompt = ()
    params: SamplingParams = field(default_factory=SamplingParams)


def _max_prompt_tokens(prompt: object, max_model_len: int) -> int:
    """An upper bound: a token has at least one byte, a character at most four, and a tokenizer adds a few tokens."""
    if isinstance(prompt, str):
        return len(prompt) * (1 if prompt.isascii() else 4) + 4
    return len(prompt) if isinstance(prompt, Sized) else max_model_len


def _with_pulled(image: Image, pulled: Mapping[bytes, Crop]) -> Image:
    crops = (replace(crop, features=pulled.get(crop.digest, crop).features) for crop in image.crops)
    return image._replace(crops=tuple(crops))


class Preprocessor:
    """Turns the raw requests of one call into the engine's validated requests."""

    def __init__(self, instance: ModelInstance, chat_settings: ChatSettings, model_names: Sequence[str]) -> None:
        for name in model_names:
            if instance.adapters.get(name):
                raise ValueError(f"lora_modules names an adapter {checks.shown(name)}, which is the model's own name")
        self._instance = instance
        self._model_names = model_names
        self.encoder = instance.prompt_encoder
        self.chats = ChatEncoder(instance.tokenizer, self.encoder, chat_settings)

    def adapter(self, model: str | None) -> Adapter | None:
        """The adapter that a call's `model` names now, or None for the model itself."""
        if not model or model in self._model_names:
            return None
        if adapter := self._instance.adapters.get(model):
            return adapter
        others = ", or an adapter that /v1/models lists" if self._instance.config.has_adapters else ""
        served = self._model_names[0]
        raise UnknownModelError(f"the model {checks.shown(model)} is not served here; use {served!r}{others}")

    def requests(
        self,
        tenant: str,
        raw_requests: Sequence[RawRequest],
        transfers: bool = False,
        seeds: Sequence[int] = (),
        images: Sequence[PendingImage] = (),
        pulled: Mapping[bytes, Crop] | None = None,
    ) -> list[Request]:
        """`transfers` says that the caller acts on `kv_transfer_params`. Without it, they must ask for no transfer.

        `seeds` replace the instance's spare seeds, which are used when the sampling parameters have none. A call
        with `images` has one prompt, and `pulled` has the crops that came from encoder workers, by their digests.
        """
        first = raw_requests[0]
        adapter = self.adapter(first.model)
        if isinstance(first, RawPoolingRequest):
            self._check_pooling_cost(first)
            return list(first.build(Origin(tenant, first.priority, first.cache_salt, adapter)))
        validator = self._instance.validator
        validator.require_task(pools=False)
        call = object()  # It tells the validator that these requests belong together.
        seeds = seeds or list(islice(self._instance.spare_seeds(), len(raw_requests)))
        params = first.params
        if not transfers:
            read_transfer_params(first.kv_transfer_params, is_enabled=False)
        elif params.structured_outputs and params.max_tokens == 1:
            params = replace(params, ignore_eos=False)  # The smg router sets it for prefill; the validator refuses it.
        try:
            validated = validator.check(params)
            return [
                validator.request(
                    prompt,
                    validated,
                    spare_seed=seed,
                    priority=first.priority,
                    cache_salt=first.salt(),
                    tenant=tenant,
                    prompt_field=first.prompt_field,
                    call=call,
                    transfers=transfers,
                    detokenizer=first.detokenizer,
                    adapter=adapter,
                    images=[_with_pulled(image, pulled or {}) for image in self._decode(tenant, first, images, prompt)],
                )
                for prompt, seed in zip(self._tokenize(raw_requests, validated, images), seeds, strict=True)
            ]
        except InvalidRequestError as error:
            raise first.rename_error_field(error) from None

    def images_to_encode(self, tenant: str, raw_request: RawRequest, images: Sequence[PendingImage]) -> list[Image]:
        """An encoder worker's images. Their prompt is tokenised only to refuse those that no context could hold."""
        field = raw_request.prompt_field
        self.encoder.encode(raw_request.prompt, field, raw_request.add_special_tokens, None, images)
        limits = self._instance.limits.images
        assert limits
        check_image_cost(field, pending_bytes(images, limits.width))
        return self._instance.images.load(images, None, tenant, raw_request.salt())

    def _decode(
        self, tenant: str, raw_request: RawRequest, images: Sequence[PendingImage], tokens: Sequence[int]
    ) -> list[Image]:
        """The images that the tokens have kept, in the order in which a chat's template wrote them."""
        if not images:
            return []
        check_image_cost(raw_request.prompt_field, pending_bytes(images))
        ordered = raw_request.prompt.images if isinstance(raw_request.prompt, RenderedChat) else images
        return self._instance.images.load(ordered, tokens, tenant, raw_request.salt())

    def _check_pooling_cost(self, raw_request: RawPoolingRequest) -> None:
        """A text that is longer than the model takes is cut or refused, so it counts as no longer."""
        longest = self._instance.limits.max_model_len
        if (keep := raw_request.truncate_prompt_tokens or 0) > 0:
            longest = min(longest, keep)
        if not raw_request.prompts:
            raise InvalidRequestError(raw_request.prompt_field, f"{raw_request.prompt_field} is empty")
        lengths = (
            min(sum(_max_prompt_tokens(part, longest) for part in parts), longest) for parts in raw_request.prompts
        )
        check_pooling_cost(raw_request.prompt_field, lengths, pooler_of(self._instance).width)

    def _tokenize(
        self, raw_requests: Sequence[RawRequest], params: ValidatedParams, images: Sequence[PendingImage]
    ) -> Iterable[Sequence[int]]:
        """Each prompt's ids. The context bounds the work for one prompt, but several have their cost checked first."""
        first = raw_requests[0]
        max_model_len = self._instance.limits.max_model_len
        keep = kept_prompt_tokens(first.truncate_prompt_tokens, max_model_len)

        def encode(prompt: Prompt) -> Sequence[int]:
            pause()
            # With images, the ids are read before the validator sees them.
            if images and not isinstance(prompt, str | RenderedChat):
                prompt = checks.token_ids(
                    first.prompt_field, prompt, self._instance.limits.vocab_size, checks.INT64_MAX
                )
            return self.encoder.encode(prompt, first.prompt_field, first.add_special_tokens, keep, images)

        def check_cost(lengths: Iterable[int]) -> None:
            cost = CostEstimate(max_model_len)
            for length in lengths:
                tokens = min(length, keep or max_model_len)
                cost.add(params.sampling, tokens, first.repeats_prompt, first.echoed_characters, first.streamed)
            cost.check(first.prompt_field)

        if len(raw_requests) == 1:
            ids = encode(first.prompt)
            check_cost([len(ids)])
            return [ids]
        lengths = [_max_prompt_tokens(raw_request.prompt, max_model_len) for raw_request in raw_requests]
        check_cost(lengths)
        longest = raw_requests[lengths.index(max(lengths))]
        encode(longest.prompt)  # If it does not fit, the call is refused before the others are tokenised.
        return (encode(raw_request.prompt) for raw_request in raw_requests)
