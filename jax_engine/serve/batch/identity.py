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
from jax_engine.core.config import HOST_SETTINGS, SOURCE_SETTINGS, EngineConfig
from jax_engine.core.settings import Settings
from jax_engine.serve.batch.sources import SourceFolders, model_patterns
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.protocols.bodies import Json
from jax_engine.weights.fingerprint import file_digests, sampled_digest, weights_digest
from jax_engine.weights.folder import PROCESSOR_FILES, TOKENIZER_FILES

FORMAT = 2

# These may differ when a job is resumed, perhaps on another machine. Models and adapters are compared by content.
_FREE_SETTINGS = {
    *(*SOURCE_SETTINGS, "compilation_cache_dir", "log_level", "async_scheduling", "speculative_config"),
    *("max_num_seqs", "max_num_batched_tokens", "block_size", "kv_cache_tokens", "kv_cache_memory_bytes"),
    *("gpu_memory_utilization", "enable_prefix_caching", *HOST_SETTINGS),
    *("enable_lora", "lora_modules", "max_loras"),
    *("allowed_media_domains", "allowed_local_media_path", "limit_mm_per_prompt", "language_model_only"),
}
# When these are unset the engine chooses them as it starts, so the values that it ends up with are compared.
_DECIDED_SETTINGS = ("dtype", "max_model_len", "kernel_backend")
_UNCOMPARED_IN_FORMAT_1 = ("kernel_backend", "tensor_parallel_size", "enable_expert_parallel")


def non_default(settings: Settings) -> Json:
    """The settings that are not at their defaults. So a release can add one and still resume older jobs."""
    values = ((setting.name, getattr(settings, setting.name), setting.default) for setting in fields(settings))
    return {name: value for name, value, default in values if value != default and name not in _FREE_SETTINGS}


def _settings(
    engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any], excluded: Collection[str]
) -> Json:
    engine = replace(engine, kv_cache_dtype=engine.cache_quantization)
    merged = {**non_default(engine), **non_default(server), **defaults}
    compared = {name: value for name, value in merged.items() if name not in excluded}
    return json.loads(json.dumps(compared, sort_keys=True))  # as they would be read back from the file


def _section(stored: Json, name: str) -> Json:
    return stored[name] if isinstance(stored.get(name), dict) else {}


def _first_difference(stored: Json, current: Json) -> str | None:
    return next(
        (name for name in sorted(stored.keys() | current.keys()) if stored.get(name) != current.get(name)), None
    )


def _describe_change(name: str, stored: Json, current: Json) -> str:
    """Describes a difference. A setting is named by its flag, since that is how the user can set it back."""
    before, after = (checks.shown(values[name]) if name in values else "unset" for values in (stored, current))
    shown = f"--{name.replace('_', '-')}" if name.isidentifier() and name.islower() else name
    return f"{shown} was {before}, and is now {after}"


@dataclass(frozen=True)
class JobIdentity:
    """What the output's first row stores as `job`. A job of format 1 has only the first four fields."""

    format: int
    input: str
    model: str
    settings: Json
    model_files: Json = field(default_factory=dict)
    tokenizer_files: Json = field(default_factory=dict)
    adapters: Json = field(default_factory=dict)  # a digest of each one's files, by its name
    # These two are known only once the model has loaded and the first row has been read, so `label` leaves them out.
    engine: Json = field(default_factory=dict)
    date: str | None = None  # what a chat template takes for today, if it asks
    # Jobs from before images lack this, so `label` leaves it out too, and it is compared only if it was stored.
    processor_files: Json = field(default_factory=dict)

    @classmethod
    def of(
        cls, input: str, sources: SourceFolders, engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any]
    ) -> Self:
        texts = [*sources.tokenizer.read_files(TOKENIZER_FILES).values(), (server.chat_template or "").encode()]
        return cls(
            format=FORMAT,
            input=input,
            model="dummy" if engine.load_format == "dummy" else weights_digest(sources.model),
            settings=_settings(engine, server, defaults, excluded=("tokenizer", *_DECIDED_SETTINGS)),
            model_files=file_digests(sources.model, model_patterns(sources.model)),
            tokenizer_files=file_digests(sources.tokenizer, TOKENIZER_FILES),
            adapters=sources.adapter_digests(),
            engine={name: value for name, value in non_default(engine).items() if name in _DECIDED_SETTINGS},
            date=date.today().isoformat() if any(b"strftime_now" in text for text in texts) else None,
            processor_files=file_digests(sources.model, PROCESSOR_FILES),
        )

    @classmethod
    def of_format_1(
        cls, input: str, sources: SourceFolders, engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any]
    ) -> Self:
        settings = _settings(engine, server, defaults, excluded=_UNCOMPARED_IN_FORMAT_1)
        return cls(1, input, sampled_digest(sources.model), settings, adapters=sources.adapter_digests())

    def continuing(self, stored: Json) -> Self:
        """A job keeps the date that it began with."""
        return replace(self, date=stored.get("date")) if stored else self

    def with_engine(self, instance: ModelInstance) -> Self:
        """Adds the settings that the engine chose, and the hardware that decides how it rounds."""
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
        labelled = replace(self, engine={}, date=None, processor_files={}).as_json()
        return hashlib.sha256(json.dumps(labelled).encode()).hexdigest()[:16]

    def label(self, position: int) -> str:
        """The request id of a line. It is unique to this job, and the same in every run of it."""
        return f"{self._digest}-{position}"

    def mismatch(self, stored: Json) -> str | None:
        """Why a file with this `job` in its first row belongs to another job, if it does. The formats must be equal."""
        if stored.get("input") != self.input:
            return "holds the answers to another input"
        if stored.get("model") != self.model:
            return "holds the answers of another model, or of another revision of this one"
        if name := _first_difference(_section(stored, "model_files"), self.model_files):
            return f"holds the answers of another model: its {name} was not the same"
        if name := _first_difference(_section(stored, "tokenizer_files"), self.tokenizer_files):
            return f"was written with another tokenizer: its {name} was not the same"
        processor_files = _section(stored, "processor_files")
        if processor_files and (name := _first_difference(processor_files, self.processor_files)):
            return f"was written with another image processor: its {name} was not the same"
        if name := _first_difference(_section(stored, "adapters"), self.adapters):
            return f"was written with other adapters: {checks.shown(name)} was added, removed or changed since"
        settings = _section(stored, "settings")
        if name := _first_difference(settings, self.settings):
            return f"was written with other settings: {_describe_change(name, settings, self.settings)}"
        engine = _section(stored, "engine")
        if name := next((name for name, value in self.engine.items() if engine.get(name) != value), None):
            return f"was written by an engine that gives other answers: {_describe_change(name, engine, self.engine)}"
        return None
