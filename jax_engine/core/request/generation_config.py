"""What a model's folder says about generating: which tokens end an answer, and the defaults for sampling."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jax_engine.core import checks
from jax_engine.core.config import GENERATION_KEYS
from jax_engine.core.limits import Limits
from jax_engine.core.request.sampling import SamplingParams, check_sampling

logger = logging.getLogger(__name__)

# Settings of transformers' `generate` that vLLM leaves to each request, with the value at which each does nothing.
_NOT_APPLIED: dict[str, object] = {"num_beams": 1, "typical_p": 1, "guidance_scale": 1}
_NOT_APPLIED |= dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0)
_NOT_APPLIED |= dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0)
_NOT_APPLIED |= dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"))
_NOT_APPLIED |= dict.fromkeys(("stop_strings", "forced_bos_token_id", "forced_eos_token_id"))

_ANY_LIMITS = Limits(
    vocab_size=1,
    token_bits=np.ones(1, np.uint32),
    max_model_len=2,
    max_num_seqs=1,
    max_num_batched_tokens=1,
    max_logprobs=0,
    block_size=16,
    pages=1,
)


def sampling_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The `override_generation_config` setting, under the names in `SamplingParams`. None removes a model's default.

    The ranges of these values do not depend on the model, so a wrong one is refused before the model loads.
    """
    renamed = {GENERATION_KEYS[key]: value for key, value in overrides.items()}
    params = SamplingParams(**{name: value for name, value in renamed.items() if value is not None})
    try:
        check_sampling(params, _ANY_LIMITS, frozenset())
    except checks.InvalidRequestError as error:
        raise ValueError(f"override_generation_config: {error}") from None
    return renamed


@dataclass(frozen=True)
class GenerationSettings:
    """A model's generation_config.json. An invalid value is dropped with a warning, so that it fails no request."""

    values: Mapping[str, Any]
    file: str

    @classmethod
    def read(cls, folder: Path, model_config: Mapping[str, Any]) -> "GenerationSettings":
        """Older models keep these in config.json. transformers looks there only if the newer file is missing."""
        file = folder / "generation_config.json"
        return cls(checks.json_object(file), file.name) if file.exists() else cls(model_config, "config.json")

    def eos_token_ids(self, tokenizer_eos: int | None, vocab_size: int) -> frozenset[int]:
        """As in vLLM, the tokenizer's own end-of-sequence token is always one of them."""
        stored = self.values.get("eos_token_id")
        listed = stored if isinstance(stored, list) else [stored]
        ids = set()
        candidates = [(id, self.file) for id in listed] + [(tokenizer_eos, "the tokenizer")]
        for id, source in candidates:
            if type(id) is int and 0 <= id < vocab_size:
                ids.add(id)
            elif id is not None:
                message = "Ignoring eos_token_id %s of %s: the model's ids run from 0 to %d"
                logger.warning(message, checks.shown(id), source, vocab_size - 1)
        return frozenset(ids)

    def sampling_defaults(self, limits: Limits) -> dict[str, Any]:
        """The model's defaults for sampling, under their names in `SamplingParams`."""
        defaults = {}
        for key, name in GENERATION_KEYS.items():
            if (value := self.values.get(key)) is None:
                continue
            try:
                check_sampling(SamplingParams(**{name: value}), limits, frozenset())
            except checks.InvalidRequestError as error:
                logger.warning("Ignoring %s of %s: %s", key, self.file, error)
            else:
                defaults[name] = value
        unused = [key for key, neutral in _NOT_APPLIED.items() if self.values.get(key) not in (None, [], neutral)]
        if unused:
            logger.warning("As in vLLM, these settings of %s are not applied: %s", self.file, ", ".join(unused))
        return defaults
