"""Rotary position embeddings: reads their settings from config.json, and makes the table of cosines and sines."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jax_engine.model.config_fields import ConfigFields

Frequencies = Float[np.ndarray, " half"]
ORIGINAL_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """One rotary embedding, with any scaling already applied to its frequencies."""

    frequencies: tuple[float, ...]
    gain: float = 1.0  # multiplies the cosines and sines
    # The context that YaRN gives. Configs often switch it on without raising max_position_embeddings.
    extended_length: int = 0
    # If not 0, the frequencies hold for only this many positions, and a larger max_model_len would choose others.
    length_limit: int = 0

    @property
    def size(self) -> int:
        """How many features it turns, at the start of each head."""
        return 2 * len(self.frequencies)

    def table(self, length: int) -> Float[np.ndarray, "length 2 half"]:
        """The cosines and sines. The host makes them, so that a position's values cannot depend on its batch."""
        # The angles are rounded to float32, as they were in training.
        angles = np.outer(np.arange(length, dtype=np.float32), np.array(self.frequencies, np.float32))
        return np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.float32(self.gain)


NO_ROPE = Rope(frequencies=())


def _default(frequencies: Frequencies, fields: ConfigFields) -> Rope:
    return Rope(tuple(frequencies))


def _linear(frequencies: Frequencies, fields: ConfigFields) -> Rope:
    return Rope(tuple(frequencies / fields.number("factor")))


def _proportional(frequencies: Frequencies, fields: ConfigFields) -> Rope:
    """Pairs the halves of a whole head, as if all of it turned, but stops all except the fastest pairs."""
    if (proportion := fields.number("partial_rotary_factor", 1)) > 1:
        raise ValueError(f"partial_rotary_factor {proportion} in {fields.place} must be at most 1")
    turns = np.arange(len(frequencies)) < int(proportion * len(frequencies))
    return Rope(tuple(np.where(turns, frequencies, 0) / fields.number("factor", 1)))


def _blend(frequencies: Frequencies, factor: float, kept: Frequencies) -> tuple[float, ...]:
    """Keeps the fraction `kept` of each frequency as it is, and slows the rest by the factor."""
    kept = np.clip(kept, 0, 1)
    return tuple(frequencies * (kept + (1 - kept) / factor))


def _llama3(frequencies: Frequencies, fields: ConfigFields) -> Rope:
    turns = fields.size(ORIGINAL_LENGTH) * frequencies / math.tau
    low = fields.number("low_freq_factor")
    high = fields.number("high_freq_factor")
    return Rope(_blend(frequencies, fields.number("factor"), (turns - low) / max(high - low, 1e-9)))


def _yarn(frequencies: Frequencies, fields: ConfigFields) -> Rope:
    length = fields.size(ORIGINAL_LENGTH)
    half = len(frequencies)
    factor = fields.number("factor", fields.size("max_position_embeddings") / length)

    def index_that_turns(times: float) -> float:
        """The fractional index of the frequency that makes this many whole turns in the original context."""
        return half * math.log(length / (times * math.tau)) / math.log(fields.number("rope_theta"))

    def gain_for(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    fast = index_that_turns(fields.number("beta_fast", 32))
    slow = index_that_turns(fields.number("beta_slow", 1))
    if fields.flag("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * half - 1)
    kept = 1 - (np.arange(half) - fast) / (slow - fast or 1e-3)
    gain = gain_for(1)
    if fields.values.get("mscale") and fields.values.get("mscale_all_dim"):
        gain = gain_for(fields.number("mscale")) / gain_for(fields.number("mscale_all_dim"))
    extended_length = int(min(length * factor, 2**31 - 1))
    return Rope(_blend(frequencies, factor, kept), fields.number("attention_factor", gain), extended_length)


def _divisors(fields: ConfigFields, key: str, count: int) -> Frequencies:
    listed = fields.values.get(key)
    kind = fields.values["rope_type"]
    if not isinstance(listed, list) or len(listed) != count:
        raise ValueError(f"rope_type {kind!r} in {fields.place} needs {key} to be a list of {count} numbers")
    return np.array([ConfigFields({key: item}, fields.place).number(key) for item in listed])


def _divided(frequencies: Frequencies, fields: ConfigFields) -> Rope:
    """It is not one of transformers' types. GGUF stores Llama 3's scaling so, with a divisor for each frequency."""
    return Rope(tuple(frequencies / _divisors(fields, "divisors", len(frequencies))))


def _longrope(frequencies: Frequencies, fields: ConfigFields) -> Rope:
    """transformers changes divisors as a sequence passes the original context. Here max_model_len chooses once."""
    length = fields.size(ORIGINAL_LENGTH, lowest=2)
    short, long = (_divisors(fields, key, len(frequencies)) for key in ("short_factor", "long_factor"))
    factor = fields.number("factor", fields.size("max_position_embeddings") / length)
    gain = fields.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(length)))
    if fields.size("max_model_len", length) > length:
        return Rope(tuple(frequencies / long), gain)
    return Rope(tuple(frequencies / short), gain, length_limit=length)


# Each type, with the keys that it may have. Types that depend on the sequence's length so far are left out, since
# cached keys would then depend on how the prompt was chunked.
_TYPES: dict[str, tuple[Callable[[Frequencies, ConfigFields], Rope], set[str]]] = {
    "default": (_default, set()),
    "linear": (_linear, {"factor"}),
    "proportional": (_proportional, {"factor"}),
    "llama3": (_llama3, {"factor", "low_freq_factor", "high_freq_factor"}),
    "divided": (_divided, {"divisors"}),
    "longrope": (_longrope, {"factor", "attention_factor", "short_factor", "long_factor"}),
    "yarn": (
        _yarn,
        {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"},
    ),
}
_SHARED_KEYS = {"rope_theta", "partial_rotary_factor", "max_position_embeddings", ORIGINAL_LENGTH}


def _read_object(config: ConfigFields, key: str) -> dict[str, object]:
    """One object of RoPE settings. `type` is the older name of `rope_type`, which wins if both are there."""
    stored = ConfigFields(config.values.get(key) or {}, f"{key} in {config.place}").values
    group = {name: value for name, value in stored.items() if value is not None}
    if "type" in group:
        group.setdefault("rope_type", group.pop("type"))
    return group


def rope_settings(config: ConfigFields) -> dict[str, object]:
    """Merges the places where a config may keep its RoPE settings.

    transformers 4 wrote rope_theta beside rope_scaling, and transformers 5 writes all of it in rope_parameters. Both
    let rope_scaling replace rope_parameters. A setting that has two different values is refused, because the two
    versions would not pick the same one.
    """
    parameters = _read_object(config, "rope_parameters")
    settings = {key: config.values[key] for key in _SHARED_KEYS if config.values.get(key) is not None}
    for key, value in (_read_object(config, "rope_scaling") or parameters).items():
        if settings.setdefault(key, value) != value:
            raise ValueError(f"{config.place} gives {key} as both {settings[key]!r} and {value!r}; remove one")
    # default_theta is a key of a family's defaults, since transformers' default for rope_theta differs by family.
    theta = settings.setdefault("rope_theta", config.number("default_theta", 10_000))
    if parameters.get("rope_theta", theta) != theta:
        raise ValueError(
            f"rope_scaling in {config.place} replaces rope_parameters, so rope_theta would be {theta!r} and not "
            f"{parameters['rope_theta']!r}; move its settings into rope_parameters"
        )
    return settings


def rope_type(config: ConfigFields) -> object:
    return rope_settings(config).get("rope_type", "default")


def with_default_rope(config: ConfigFields, parameters: Mapping[str, object]) -> ConfigFields:
    """For a family whose RoPE is scaled if its config has no object of RoPE settings at all."""
    if config.values.get("rope_scaling") or config.values.get("rope_parameters") is not None:
        return config
    return config.with_values(rope_parameters=parameters)


def without_rope_keys(config: ConfigFields, *keys: str) -> ConfigFields:
    """The config without these RoPE settings, which the caller has dealt with and `read_rope` would refuse."""
    objects = {name: _read_object(config, name) for name in ("rope_parameters", "rope_scaling")}
    return config.with_values(
        **{name: {key: value for key, value in stored.items() if key not in keys} for name, stored in objects.items()}
    )


def _rotated_size(fields: ConfigFields, head_size: int, default_factor: float | None) -> int:
    if default_factor is None:
        fields.require(partial_rotary_factor=1)
        return head_size
    factor = fields.number("partial_rotary_factor", default_factor)
    size = int(head_size * factor)
    if size % 2 or not 0 < size <= head_size:
        raise ValueError(
            f"partial_rotary_factor {factor} in {fields.place} must leave an even part of a head's {head_size} features"
        )
    return size


def read_rope(config: ConfigFields, head_size: int, max_length: int, rotary_factor: float | None = None) -> Rope:
    """`rotary_factor` is the default of partial_rotary_factor, in a family that may turn only the start of a head."""
    defaults = {"max_position_embeddings": max_length, ORIGINAL_LENGTH: max_length}
    fields = ConfigFields(defaults | rope_settings(config), f"the RoPE settings of {config.place}")
    scale, type_keys = fields.choice("rope_type", _TYPES, "default")
    size = head_size if scale is _proportional else _rotated_size(fields, head_size, rotary_factor)
    if unknown := fields.values.keys() - type_keys - _SHARED_KEYS - {"rope_type"}:
        raise ValueError(f"{', '.join(sorted(unknown))} in {fields.place} is not supported")
    if fields.number("rope_theta") <= 1:
        raise ValueError(f"rope_theta in {config.place} must be above 1")
    fields = fields.with_values(max_model_len=config.values.get("max_model_len"))
    return scale(fields.number("rope_theta") ** -(np.arange(0, size, 2) / size), fields)
