"""Reads the `speculative_config` setting."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any

from jax_engine.core import checks
from jax_engine.core.settings import INT32_MAX, Settings, between, likely_meant, one_of, setting

DRAFT_MODEL_KEYS = ("model", "revision", "quantization", "max_model_len")
DRAFT_METHODS = ("ngram", "draft_model")
# Without a method, vLLM tells the kind of drafter from the model. These words name heads that cannot run alone.
_DRAFT_HEADS = re.compile(r"eagle|medusa|dflash|dspark|speculator|accelerator|(?<![a-z])mtp(?![a-z])|-assistant$")
_DRAFT_TUNING_KEYS = (
    *("attention_backend", "disable_by_batch_size", "disable_padded_drafter_batch", "draft_tensor_parallel_size"),
    *("enforce_eager", "moe_backend"),
)


def unsupported_drafter(mapping: object) -> str | None:
    """The method or the model of a `speculative_config` that asks for a drafter of a kind that we do not have."""
    if not isinstance(mapping, Mapping):
        return None
    method = mapping.get("method")
    model = mapping.get("model")
    if isinstance(method, str):
        return None if likely_meant(method, DRAFT_METHODS) else method
    is_head = method is None and isinstance(model, str) and _DRAFT_HEADS.search(PurePath(model).name.lower())
    return model if is_head else None


def checked_speculation(name: str, value: Any) -> dict[str, Any] | None:
    return None if unsupported_drafter(value) else SpeculativeConfig.from_mapping(name, value).as_mapping()


@dataclass(frozen=True)
class SpeculativeConfig(Settings):
    """The keys of the `speculative_config` setting."""

    method: str = setting("ngram", "what drafts", str, one_of(*DRAFT_METHODS))
    num_speculative_tokens: int = setting(5, "the most drafts a step for one sequence", int, between(1, 32))
    prompt_lookup_min: int | None = setting(None, "the shortest n-gram to match", int, between(1, 16))
    prompt_lookup_max: int | None = setting(None, "the longest n-gram to match", int, between(1, 16))
    model: str | None = setting(None, "the draft model's name or folder", str)
    revision: str | None = setting(None, "its revision", str)
    quantization: str | None = setting(None, "as the engine's", str)
    max_model_len: int | None = setting(None, "no drafts are made beyond this length", int, between(2, INT32_MAX))

    @classmethod
    def from_mapping(cls, name: str, mapping: object) -> "SpeculativeConfig":
        if not isinstance(mapping, Mapping):
            raise ValueError(f"{name} must be a JSON object, not {checks.shown(mapping)}")
        values = {key: value for key, value in mapping.items() if value is not None and key not in _DRAFT_TUNING_KEYS}
        if values.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling
            del values["model"]
        method = values.setdefault("method", "draft_model" if "model" in values else "ngram")
        method_keys = ("prompt_lookup_min", "prompt_lookup_max") if method == "ngram" else DRAFT_MODEL_KEYS
        try:
            cls(method=method)
            if unknown := [key for key in values if key not in ("method", "num_speculative_tokens", *method_keys)]:
                raise ValueError(f"{checks.shown(unknown[0])} is not supported with the method {method}")
            config = cls(**values)
            if method == "draft_model" and not config.model:
                raise ValueError("the method draft_model needs a model")
            if not config.ngram_sizes:
                raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        return config

    def as_mapping(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def ngram_sizes(self) -> range:
        longest = self.prompt_lookup_max or max(4, self.prompt_lookup_min or 0)
        return range(self.prompt_lookup_min or min(2, longest), longest + 1)
