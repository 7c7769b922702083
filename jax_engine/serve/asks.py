"""What a transport asks for, and its way through the door. All of it may be slow, so none runs on the event loop."""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jax_engine.core import checks
from jax_engine.core.request import Request
from jax_engine.core.sampling import SamplingParams
from jax_engine.instance import Instance
from jax_engine.serve.transfer import read_transfer
from jax_engine.text.detokenizer import StreamDetokenizer
from jax_engine.text.prompt import Prompt, PromptEncoder

MAX_SEQUENCES = 4096  # of one call: its prompts times their n
_STRUCTURE = re.compile(r"^structured_outputs\.\w+(?= is refused| must be a string)")


@dataclass(frozen=True, kw_only=True)
class Ask:
    """Nothing in it has been checked."""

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
    kv_transfer_params: object = None  # These two are the same for all the asks of a call.
    ec_transfer_params: object = None


class Preparer:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self.encoder = PromptEncoder(instance.tokenizer, instance.limits.max_model_len)

    def requests(self, tenant: str, asks: Iterable[Ask], transfers: bool = False) -> list[Request]:
        """With `transfers` the caller has read the transfer fields, and acts on them. Otherwise they must be off."""
        requests: list[Request] = []
        sequences, call = 0, object()
        for ask, seed in zip(asks, self._instance.spare_seeds(), strict=False):
            if not (transfers or requests):
                read_transfer(ask.kv_transfer_params, ask.ec_transfer_params, is_enabled=False)
            try:
                requests.append(self._request(tenant, ask, seed, call, transfers))
            except ValueError as error:
                raise ValueError(_STRUCTURE.sub(ask.structure_field or r"\g<0>", str(error))) from None
            if (sequences := sequences + requests[-1].sampling.n) > MAX_SEQUENCES:
                raise ValueError(f"the items of {ask.prompt_field} times n may be at most {MAX_SEQUENCES}")
        return requests

    def _request(self, tenant: str, ask: Ask, seed: int, call: object, transfers: bool) -> Request:
        prompt, keep, length = ask.prompt, ask.truncate_prompt_tokens, self._instance.limits.max_model_len
        if keep is not None:
            keep = length - 1 if keep == -1 else checks.integer("truncate_prompt_tokens", keep, 1, length)
        prompt = self.encoder.encode(prompt, ask.prompt_field, ask.add_special_tokens, keep)
        params = ask.params
        if transfers and params.structured_outputs and params.max_tokens == 1:
            params = replace(params, ignore_eos=False)  # smg sets it for prefill, and the door would refuse it.
        request = self._instance.door.request(
            prompt,
            params,
            spare_seed=seed,
            priority=ask.priority,
            cache_salt=secrets.token_hex(16) if ask.bypass_cache else ask.cache_salt,
            tenant=tenant,
            prompt_field=ask.prompt_field,
            call=call,
            transfers=transfers,
        )
        if not ask.markers:
            return request
        tokenizer = self._instance.tokenizer
        kept = {token for marker in ask.markers for token in tokenizer.encode(marker, add_special_tokens=False)}
        return replace(request, detokenizer=partial(StreamDetokenizer, tokenizer, kept=kept))
