"""What makes a job the same job: its input, its model, and the settings that can change an answer.

Stored results depend on every digest here. A change to one needs a new `FORMAT`, and a reader for the old.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

from jax_engine.core import checks
from jax_engine.core.config import HOST_SETTINGS, EngineConfig, Settings
from jax_engine.model.fingerprint import fingerprint
from jax_engine.model.folder import ModelFolder
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.openai.bodies import Json

FORMAT = 1

# These may differ when a job is resumed, perhaps on another machine. The first two are in the model's fingerprint.
_FREE_SETTINGS = {
    *("model", "revision", "compilation_cache_dir", "kernel_backend", "async_scheduling", "speculative_config"),
    *("max_num_seqs", "max_num_batched_tokens", "tensor_parallel_size", "enable_expert_parallel"),
    *("block_size", "kv_cache_tokens", "gpu_memory_utilization", "enable_prefix_caching"),
    *HOST_SETTINGS,
}


def _changed(settings: Settings) -> Json:
    """Defaults are left out, so a release may add a setting and still resume the jobs of earlier ones."""
    values = ((each.name, getattr(settings, each.name), each.default) for each in fields(settings))
    return {name: value for name, value, default in values if value != default and name not in _FREE_SETTINGS}


@dataclass(frozen=True)
class Identity:
    input: str
    model: str
    settings: Json

    @classmethod
    def of(cls, input: str, engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any]) -> "Identity":
        settings = json.loads(json.dumps({**_changed(engine), **_changed(server), **defaults}, sort_keys=True))
        return cls(input, fingerprint(ModelFolder.open(engine.model, engine.revision)), settings)

    def as_json(self) -> Json:
        return {"format": FORMAT, **asdict(self)}

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(json.dumps(self.as_json()).encode()).hexdigest()[:16]

    def label(self, place: int) -> str:
        """Unique to a line of this job, and the same in every run of it."""
        return f"{self._digest}-{place}"

    def objection(self, stored: object) -> str | None:
        """Why a file whose first row has this `job` is not ours."""
        if not isinstance(stored, dict) or type(stored.get("format")) is not int:
            return "was not written by jax-engine batch"
        if stored["format"] > FORMAT:
            return f"has format {stored['format']}, which needs a newer jax-engine than this one, of format {FORMAT}"
        if stored.get("input") != self.input:
            return "holds the answers to another input"
        if stored.get("model") != self.model:
            return "holds the answers of another model, or of another revision of this one"
        theirs = stored["settings"] if isinstance(stored.get("settings"), dict) else {}
        for name in sorted(theirs.keys() | self.settings.keys()):
            if theirs.get(name) != self.settings.get(name):
                then, now = (checks.shown(each[name]) if name in each else "unset" for each in (theirs, self.settings))
                return f"was written with other settings: --{name.replace('_', '-')} was {then}, and is now {now}"
        return None
