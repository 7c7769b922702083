"""A request as a transport gives it, and its tokenising and validation. Both may be slow, so they run on workers."""

import secrets
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from jax_engine.api.instance import ModelInstance
from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.structure import STRUCTURE_KINDS
from jax_engine.core.request.types import Request
from jax_engine.core.request.validator import ValidatedParams
from jax_engine.core.updates import Update
from jax_engine.serve.cost import Cost
from jax_engine.serve.errors import RequestFailedError
from jax_engine.serve.handover.params import read_transfer
from jax_engine.text.detokenizer import StreamDetokenizer
from jax_engine.text.prompt import Prompt, PromptEncoder

_STRUCTURE_FIELDS = ("structured_outputs", *(f"structured_outputs.{kind}" for kind in STRUCTURE_KINDS))


@dataclass(frozen=True, kw_only=True)
class RawRequest:
    """Nothing in it has been checked. The asks of one call differ only in their prompts."""

    prompt: Prompt
    params: SamplingParams
    prompt_field: str = "prompt"  # its name in the caller's protocol, for errors
    structure_field: str = ""  # the same for its structured_outputs, if the transport made those
    add_special_tokens: bool = True
    markers: Sequence[str] = ()  # The answer's text keeps these even if they are special tokens.
    truncate_prompt_tokens: int | None = None  # keeps this many from the end; -1 keeps as many as fit
    priority: int = 0
    cache_salt: str | None = None
    bypass_cache: bool = False
    kv_transfer_params: object = None
    ec_transfer_params: object = None
    streamed: bool = False  # The answers are sent as they come, and not kept.
    repeats_prompt: bool = False  # Each choice's reply has the prompt's text or ids.
    echoed_characters: int = 0  # of other text that each choice repeats

    def in_own_words(self, error: InvalidRequestError) -> InvalidRequestError:
        """A refusal of a structure that the transport made names the fields that it was made from."""
        is_ours = self.structure_field and error.field in _STRUCTURE_FIELDS
        return error.renamed(self.structure_field) if is_ours else error

    def failure(self, last: Update) -> Exception:
        """Why its request ended in the engine with no answer."""
        return self.in_own_words(last.refusal) if last.refusal else RequestFailedError(last.stop_reason)


def _most_tokens(prompt: Prompt, context: int) -> int:
    """A token has at least one byte, a character has at most four, and a tokenizer adds a few tokens of its own."""
    if isinstance(prompt, str):
        return len(prompt) * (1 if prompt.isascii() else 4) + 4
    return len(prompt) if isinstance(prompt, Sized) else context


class Preprocessor:
    def __init__(self, instance: ModelInstance) -> None:
        self._instance = instance
        self.encoder = PromptEncoder(instance.tokenizer, instance.limits.max_model_len)

    def requests(
        self, tenant: str, asks: Sequence[RawRequest], transfers: bool = False, seeds: Sequence[int] = ()
    ) -> list[Request]:
        """With `transfers` the caller has read the transfer fields, and acts on them. Otherwise they must be off.

        `seeds` are for prompts that have none, in place of the engine's spare ones.
        """
        first, validator, call = asks[0], self._instance.validator, object()
        seeds = seeds or list(islice(self._instance.spare_seeds(), len(asks)))
        params = first.params
        if not transfers:
            read_transfer(first.kv_transfer_params, first.ec_transfer_params, is_enabled=False)
        elif params.structured_outputs and params.max_tokens == 1:
            params = replace(params, ignore_eos=False)  # smg sets it for prefill, and the validator would refuse it.
        try:
            checked = validator.check(params)
            requests = [
                validator.request(
                    prompt,
                    checked,
                    spare_seed=seed,
                    priority=first.priority,
                    cache_salt=secrets.token_hex(16) if first.bypass_cache else first.cache_salt,
                    tenant=tenant,
                    prompt_field=first.prompt_field,
                    call=call,
                    transfers=transfers,
                )
                for prompt, seed in zip(self._prompts(asks, checked), seeds, strict=True)
            ]
        except InvalidRequestError as error:
            raise first.in_own_words(error) from None
        if not first.markers:
            return requests
        tokenizer = self._instance.tokenizer
        kept = {token for marker in first.markers for token in tokenizer.encode(marker, add_special_tokens=False)}
        return [replace(request, detokenizer=partial(StreamDetokenizer, tokenizer, kept=kept)) for request in requests]

    def _prompts(self, asks: Sequence[RawRequest], params: ValidatedParams) -> Iterable[Sequence[int]]:
        """Each prompt's ids. The context bounds the work for one prompt; several are estimated first."""
        first, context = asks[0], self._instance.limits.max_model_len
        if (keep := first.truncate_prompt_tokens) is not None:
            keep = context - 1 if keep == -1 else checks.integer("truncate_prompt_tokens", keep, 1, context)

        def encode(prompt: Prompt) -> Sequence[int]:
            pause()
            return self.encoder.encode(prompt, first.prompt_field, first.add_special_tokens, keep)

        def check_cost(lengths: Iterable[int]) -> None:
            cost = Cost(context)
            for length in lengths:
                tokens = min(length, keep or context)
                cost.add(params.sampling, tokens, first.repeats_prompt, first.echoed_characters, first.streamed)
            cost.check(first.prompt_field)

        if len(asks) == 1:
            ids = encode(first.prompt)
            check_cost([len(ids)])
            return [ids]
        lengths = [_most_tokens(ask.prompt, context) for ask in asks]
        check_cost(lengths)
        encode(asks[lengths.index(max(lengths))].prompt)  # One that does not fit is refused before the others' work.
        return (encode(ask.prompt) for ask in asks)
