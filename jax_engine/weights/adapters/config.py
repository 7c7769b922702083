"""Reads adapter_config.json: refuses what is not a plain addend, and gives each target's rank and scale."""

from collections.abc import Mapping
from typing import Any

from jax_engine.core import checks
from jax_engine.weights.adapters.adapter import MAX_RANK
from jax_engine.weights.adapters.patterns import Matcher, PatternTable, endings

ALL_LINEAR = "all-linear"
MAX_ALPHA = 1e9
_MAX_NAMES = 1_000_000

_READ = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# These describe the base model or the training, or are options of something that is refused if it is switched on.
_WITHOUT_EFFECT = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("fan_in_fan_out", "lora_dropout", "runtime_config", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "merge_weights"),
}
# These leave the base model as it is.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")


def _refuse_unsupported(values: Mapping[str, Any]) -> None:
    if (kind := values.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"peft_type {checks.shown(kind)} is not supported; it must be 'LORA'")
    if (bias := values.get("bias")) not in (None, "none"):
        raise ValueError(f"bias {checks.shown(bias)} is not supported; it must be 'none'")
    if (initialisation := values.get("init_lora_weights")) not in _PLAIN_INITIALISATIONS:
        raise ValueError(
            f"init_lora_weights {checks.shown(initialisation)} is not supported, since it may change the base model; "
            "have PEFT save a plain LoRA, with path_initial_model_for_weight_conversion"
        )
    for field, value in values.items():
        # An empty config switches its variant on, with that variant's defaults.
        is_set = value or (value == {} and field.endswith("_config"))
        if is_set and field not in _READ and field not in _WITHOUT_EFFECT:
            raise ValueError(
                f"{field[:100]!r} is {checks.shown(value)}, which is not supported: an adapter may only add B·A to "
                "matrices; merge this one into its base model with PEFT"
            )


class LoraConfig:
    """The fields of a PEFT config, as PEFT applies them to a module's or a parameter's name."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        _refuse_unsupported(values)
        self._values = values
        self._matcher = Matcher()
        self._rank = _rank("r", values.get("r", 8))
        self._alpha = _alpha("lora_alpha", values.get("lora_alpha", 8))
        self._is_rank_stabilised = checks.flag("use_rslora", values.get("use_rslora") or False)
        ranks = {key: _rank("each value in rank_pattern", rank) for key, rank in self._table("rank_pattern")}
        alphas = {key: _alpha("each value in alpha_pattern", alpha) for key, alpha in self._table("alpha_pattern")}
        self._ranks = PatternTable("rank_pattern", ranks, self._matcher)
        self._alphas = PatternTable("alpha_pattern", alphas, self._matcher)
        lists = ("target_modules", "exclude_modules", "target_parameters", "layers_pattern")
        self._names = {field: self._listed(field) for field in lists}
        layers = values.get("layers_to_transform")
        layers = [] if layers is None else layers if isinstance(layers, list) else [layers]
        self._layers = {checks.integer("layers_to_transform", layer, 0, _MAX_NAMES, is_item=True) for layer in layers}

    def rank(self, name: str) -> int:
        return self._ranks.get(name, self._rank)

    def scale(self, name: str) -> float:
        rank = self.rank(name)
        return self._alphas.get(name, self._alpha) / float(rank**0.5 if self._is_rank_stabilised else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(ending in self._names["target_parameters"] for ending in endings(name))

    def targets_module(self, name: str) -> bool:
        targets = self._values.get("target_modules")
        if self._selects("exclude_modules", name):
            return False
        if targets is None:  # PEFT then has a default for each family.
            return not self._names["target_parameters"]
        if isinstance(targets, str):
            return targets.lower() == ALL_LINEAR or self._selects("target_modules", name)
        return name in self._names["target_modules"] or (
            self._selects("target_modules", name) and self._in_layers(name)
        )

    def _selects(self, field: str, name: str) -> bool:
        """A string is a regular expression for the whole name, and a list holds names' last dotted parts."""
        if isinstance(pattern := self._values.get(field), str):
            return bool(self._matcher.match(field, pattern, name, r"(?:{})\Z"))
        return any(ending in self._names[field] for ending in endings(name))

    def _in_layers(self, name: str) -> bool:
        if not self._layers:
            return True
        for pattern in self._names["layers_pattern"] or ["[^.]*"]:
            if found := self._matcher.match("layers_pattern", pattern, name, r"(?:^|.*?\.)(?:{})\.(?P<layer>\d+)\."):
                return int(found["layer"]) in self._layers
        return False

    def _table(self, field: str) -> list[tuple[str, Any]]:
        table = self._values.get(field) or {}
        if not isinstance(table, Mapping):
            raise ValueError(f"{field} must be an object, not {checks.shown(table)}")
        return list(table.items())

    def _listed(self, field: str) -> dict[str, None]:
        """The field's strings, as an ordered set."""
        value = self._values.get(field) or []
        listed = [value] if isinstance(value, str) else checks.items(field, value, _MAX_NAMES)
        return dict.fromkeys(checks.text(field, item, _MAX_NAMES, is_item=True) for item in listed)


def _rank(field: str, value: object) -> int:
    return checks.integer(field, value, 1, MAX_RANK)


def _alpha(field: str, value: object) -> float:
    return checks.number(field, value, -MAX_ALPHA, MAX_ALPHA)
