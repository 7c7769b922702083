"""What makes a job the same job: its input, its model and tokenizer, and whatever else can change an answer.

Stored results depend on every digest here. A change to one needs a new `FORMAT`, and a reader for the old.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import date
from functools import cached_property
from typing import Any, Self

from jax_engine.api.instance import ModelInstance
from jax_engine.core import checks
from jax_engine.core.config import HOST_SETTINGS, EngineConfig, Settings
from jax_engine.serve.batch.sources import Sources
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.protocols.bodies import Json
from jax_engine.weights.fingerprint import file_digests, sampled_digest, weights_digest
from jax_engine.weights.folder import MODEL_FILES, TOKENIZER_FILES

FORMAT = 2

# These may differ when a job is resumed, perhaps on another machine. The model is compared by its contents.
_FREE_SETTINGS = {
    *("model", "revision", "compilation_cache_dir", "async_scheduling", "speculative_config"),
    *("max_num_seqs", "max_num_batched_tokens", "block_size", "kv_cache_tokens"),
    *("gpu_memory_utilization", "enable_prefix_caching", *HOST_SETTINGS),
}
# The engine decides these as it starts unless they are given, so it is what they come to that is compared.
_DECIDED_SETTINGS = ("dtype", "max_model_len", "kernel_backend")
_UNCOMPARED_IN_FORMAT_1 = ("kernel_backend", "tensor_parallel_size", "enable_expert_parallel")


def _changed(settings: Settings) -> Json:
    """Defaults are left out, so a release may add a setting and still resume the jobs of earlier ones."""
    values = ((each.name, getattr(settings, each.name), each.default) for each in fields(settings))
    return {name: value for name, value, default in values if value != default and name not in _FREE_SETTINGS}


def _settings(engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any], but: Collection[str]) -> Json:
    given = {**_changed(engine), **_changed(server), **defaults}
    return json.loads(json.dumps({name: given[name] for name in given if name not in but}, sort_keys=True))


def _part(stored: Json, name: str) -> Json:
    return stored[name] if isinstance(stored.get(name), dict) else {}


def _first_difference(then: Json, now: Json) -> str | None:
    return next((name for name in sorted(then.keys() | now.keys()) if then.get(name) != now.get(name)), None)


def _change(name: str, then: Json, now: Json) -> str:
    """A setting is named by its flag, which is how to set it back."""
    before, after = (checks.shown(each[name]) if name in each else "unset" for each in (then, now))
    shown = f"--{name.replace('_', '-')}" if name.isidentifier() and name.islower() else name
    return f"{shown} was {before}, and is now {after}"


@dataclass(frozen=True)
class Identity:
    """A job of format 1 has only the first four fields."""

    format: int
    input: str
    model: str
    settings: Json
    model_files: Json = field(default_factory=dict)
    tokenizer_files: Json = field(default_factory=dict)
    # These two are not known until the model has loaded and the first row is read, so no label depends on them.
    engine: Json = field(default_factory=dict)
    date: str | None = None  # what a chat template takes for today, if it asks

    @classmethod
    def of(
        cls, input: str, sources: Sources, engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any]
    ) -> Self:
        texts = [*sources.tokenizer.read_files(TOKENIZER_FILES).values(), (server.chat_template or "").encode()]
        return cls(
            format=FORMAT,
            input=input,
            model="dummy" if engine.load_format == "dummy" else weights_digest(sources.model),
            settings=_settings(engine, server, defaults, but=("tokenizer", *_DECIDED_SETTINGS)),
            model_files=file_digests(sources.model, MODEL_FILES),
            tokenizer_files=file_digests(sources.tokenizer, TOKENIZER_FILES),
            engine={name: value for name, value in _changed(engine).items() if name in _DECIDED_SETTINGS},
            date=date.today().isoformat() if any(b"strftime_now" in text for text in texts) else None,
        )

    @classmethod
    def of_format_1(
        cls, input: str, sources: Sources, engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any]
    ) -> Self:
        settings = _settings(engine, server, defaults, but=_UNCOMPARED_IN_FORMAT_1)
        return cls(1, input, sampled_digest(sources.model), settings)

    def on_engine(self, instance: ModelInstance) -> Self:
        """Adds what the engine decided, and how it rounds."""
        if self.format == 1:
            return self
        programs = instance.runner.programs
        decided = {name: getattr(instance.config, name) for name in _DECIDED_SETTINGS}
        decided["the kind of device"] = programs.mesh.devices.flat[0].device_kind
        if instruction_set := getattr(programs.backend, "instruction_set", None):
            decided["JAX_ENGINE_CPU_ISA"] = instruction_set
        return replace(self, engine=decided)

    def as_json(self) -> Json:
        return {name: value for name, value in asdict(self).items() if value or name == "settings"}

    @cached_property
    def _digest(self) -> str:
        labelled = replace(self, engine={}, date=None).as_json()
        return hashlib.sha256(json.dumps(labelled).encode()).hexdigest()[:16]

    def label(self, place: int) -> str:
        """Unique to a line of this job, and the same in every run of it."""
        return f"{self._digest}-{place}"

    def objection(self, stored: Json) -> str | None:
        """Why a file whose first row has this `job`, of the same format, is not ours."""
        if stored.get("input") != self.input:
            return "holds the answers to another input"
        if stored.get("model") != self.model:
            return "holds the answers of another model, or of another revision of this one"
        if name := _first_difference(_part(stored, "model_files"), self.model_files):
            return f"holds the answers of another model: its {name} was not the same"
        if name := _first_difference(_part(stored, "tokenizer_files"), self.tokenizer_files):
            return f"was written with another tokenizer: its {name} was not the same"
        if name := _first_difference(theirs := _part(stored, "settings"), self.settings):
            return f"was written with other settings: {_change(name, theirs, self.settings)}"
        theirs = _part(stored, "engine")
        if name := next((name for name, value in self.engine.items() if theirs.get(name) != value), None):
            return f"was written by an engine that gives other answers: {_change(name, theirs, self.engine)}"
        return None
