"""Finds a model's files, in a local folder or on the Hugging Face Hub."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from jax_engine.core import checks
from jax_engine.core.config import EngineConfig
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.config_overrides import overridden
from jax_engine.weights.hub import Hub, Snapshot
from jax_engine.weights.sources.gguf import locate

if TYPE_CHECKING:
    from jax_engine.weights.sources.gguf.small_files import GgufModel

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
_MODELOPT = "hf_quant_config.json"

# These are patterns. config.json is also the tokenizer's, since the model's type can choose the tokenizer's class.
MODEL_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", "chat_template.json"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # of a model that takes images
MODULES = "modules.json"  # It marks a folder of sentence-transformers.
_POOLER_CONFIGS = (
    *(MODULES, "config_sentence_transformers.json", "sentence_*_config.json"),
    *("*_Pooling/config.json", "*_Dense/config.json", "*_Normalize/config.json"),
)
POOLER_FILES = (*_POOLER_CONFIGS, "*_Dense/model.safetensors")
_SMALL_FILES = (*MODEL_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES, *_POOLER_CONFIGS, WEIGHTS_INDEX)
# On the Hub, added_tokens.json repeats what tokenizer.json holds. Without its processor's files, a model takes text.
_OPTIONAL_OFFLINE = ("added_tokens.json", _ADAPTER, _MODELOPT, *PROCESSOR_FILES)

# The folder of a saved checkpoint holds this file, which names the last complete save. It is empty until there is one.
MARKER = "jax-engine.json"
FORMAT_VERSION = 3  # the newest. A save takes the oldest that can hold its weights.


def _is_inside(name: object) -> bool:
    """Whether it is a relative path that cannot lead out of its folder."""
    return isinstance(name, str) and not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


def _is_small_file(name: Any) -> bool:
    patterns = (*_SMALL_FILES, *POOLER_FILES)
    return _is_inside(name) and any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in patterns)


def save_folder(path: Path, number: int) -> Path:
    return path / f"save-{number}"


def last_save(path: Path) -> tuple[int, list[str]]:
    """The number of a saved checkpoint's last complete save, or 0 if it has none, and the small files in that."""
    if not (path / MARKER).stat().st_size:
        return 0, []
    marker = ConfigFields(ModelFolder(path).read_json(MARKER), str(path / MARKER))
    if (version := marker.size("format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"{path} is a checkpoint of format version {version}, and this jax-engine knows versions up to "
            f"{FORMAT_VERSION}; upgrade jax-engine"
        )
    files = marker.values.get("files")
    if not isinstance(files, list) or not all(map(_is_small_file, files)):
        raise ValueError(f"files in {marker.place} must be a list of the save's config and tokenizer files")
    return marker.size("save"), files


@dataclass(frozen=True)
class ModelFolder:
    """A model's files on the local disk.

    Opening one fetches only the small files, so an unsupported model is refused before its weights download.
    """

    path: Path
    snapshot: Snapshot | None = None  # It is set if the model is from the Hub.
    is_saved: bool = False  # It is a checkpoint that `LLM.save` wrote, and `path` is the folder of its last save.
    overrides: Mapping[str, Any] | None = None  # to config.json
    gguf: "GgufModel | None" = None  # If it is set, `path` holds the small files that its metadata stands for.

    @classmethod
    def of_model(cls, config: EngineConfig) -> "ModelFolder":
        hub = Hub(config.download_dir, config.hf_token)
        folder = cls.open(config.model, config.revision, hub, "gguf" in (config.load_format, config.quantization))
        if folder.snapshot and not folder.gguf and config.load_format != "dummy":
            names = folder.snapshot.file_names()
            if locate.has_only_gguf(names) or config.load_format == "gguf":
                locate.refuse_unnamed_type(config.model, names)
        return replace(folder, overrides=config.hf_overrides)

    def tokenizer_folder(self, config: EngineConfig) -> "ModelFolder":
        """The folder that holds this model's tokenizer. Unless the settings name another, it is this one."""
        name = config.tokenizer or config.model
        folder = self
        path = Path(os.path.expanduser(name))
        if config.tokenizer and (path / "tokenizer.json").exists() and not (path / MARKER).exists():
            return ModelFolder(path)  # `open` could take the folder to mean a GGUF file in it.
        if name != config.model or config.tokenizer_revision not in (None, config.revision):
            folder = self.open(name, config.tokenizer_revision, Hub(config.download_dir, config.hf_token))
        if folder.gguf and folder.gguf.tokenizer_refusal:
            raise ValueError(folder.gguf.tokenizer_refusal)
        return folder

    @classmethod
    def open(
        cls, name: str, revision: str | None = None, hub: Hub | None = None, prefers_gguf: bool = False
    ) -> "ModelFolder":
        path = Path(os.path.expanduser(name))
        if os.path.exists(path / MARKER):
            return cls._open_saved(path)
        if files := locate.local_files(name, prefers_gguf):
            return cls._open_gguf(files)
        if fetched := locate.hub_files(name, revision or "main", hub or Hub()):
            return cls._open_gguf(*fetched)
        if path.is_file():
            raise ValueError(
                f"{name!r} is a file, and not GGUF; give the folder that holds config.json and the weights"
            )
        if name.startswith((".", "/", "~")) and not path.is_dir():
            raise ValueError(f"the folder {name!r} does not exist")
        if not path.is_dir():
            needed = [pattern for pattern in _SMALL_FILES if pattern not in _OPTIONAL_OFFLINE]
            snapshot = Snapshot.open(hub or Hub(), name, revision or "main", needed, _OPTIONAL_OFFLINE)
            return cls(snapshot.path, snapshot)
        return cls(path)

    @classmethod
    def _open_gguf(cls, files: Sequence[Path], snapshot: Snapshot | None = None) -> "ModelFolder":
        from jax_engine.weights.sources.gguf.small_files import GgufModel  # It imports JAX and the gguf library.

        model = GgufModel(files)
        return cls(model.folder, snapshot, gguf=model)

    @classmethod
    def _open_saved(cls, path: Path) -> "ModelFolder":
        number, files = last_save(path)
        if not number:
            raise ValueError(f"{path} is incomplete: the first save to it has not finished")
        folder = save_folder(path, number)
        if missing := [name for name in files if not (folder / name).exists()]:
            raise ValueError(f"{path} is incomplete: it has no {folder.name}/{missing[0]}, which {MARKER} lists")
        return cls(folder, is_saved=True)

    @property
    def hub_name(self) -> str | None:
        return self.snapshot.name if self.snapshot else None

    @property
    def hub_version(self) -> str | None:
        """What tells a model on the Hub from any other: its commit, and which of that commit's GGUF files it is."""
        if not self.snapshot:
            return None
        if not self.gguf:
            return self.snapshot.path.name
        return self.gguf.header.files[0].relative_to(self.snapshot.path.parent).as_posix()

    @cached_property
    def config(self) -> dict[str, Any]:
        if (self.path / _ADAPTER).exists() and not (self.path / "config.json").exists():
            raise self._adapter_refusal()
        return overridden(self.read_json("config.json"), self.overrides or {})

    @cached_property
    def merged_config(self) -> dict[str, Any]:
        """config.json over its `text_config`, since either may hold the dtype, the end tokens and the quantisation."""
        text_config = ConfigFields(self.config.get("text_config") or {}, "text_config in config.json").values
        merged: dict[str, Any] = {}
        for config in (text_config, self.config):
            values = {**config, "dtype": config.get("dtype") or config.get("torch_dtype")}
            merged |= {key: value for key, value in values.items() if value is not None}
        if "quantization_config" not in merged and (self.path / _MODELOPT).exists():
            merged["quantization_config"] = {**self.read_json(_MODELOPT), "quant_method": "modelopt"}
        return merged

    def read_json(self, name: str) -> dict[str, Any]:
        if not (self.path / name).exists():
            raise ValueError(f"{self.hub_name or self.path} has no {name}")
        return checks.json_object(self.path / name)

    def read_files(self, patterns: Sequence[str]) -> dict[str, bytes]:
        """The files that match, by their names relative to the folder."""
        files = (file for pattern in patterns for file in sorted(self.path.glob(pattern)) if file.is_file())
        return {file.relative_to(self.path).as_posix(): file.read_bytes() for file in files}

    def weight_files(self) -> list[Path]:
        """The GGUF or safetensors files. The latter are fetched from the Hub if need be."""
        if self.gguf:
            return list(self.gguf.header.files)
        if (self.path.parent / MARKER).exists() and not any(self.path.glob("*.safetensors")):
            raise ValueError(f"{self.path} is only a part of a saved checkpoint; give {self.path.parent}")
        first = self._first_weight_file(self._weight_candidates())
        names = self._files_in_index(first) if first.endswith(".json") else [first]
        if self.snapshot:
            self.snapshot.fetch(names)
        if missing := [name for name in names if not (self.path / name).is_file()]:
            raise ValueError(f"{self.hub_name or self.path} has no {missing[0]}, which {first} lists")
        if (self.path / _ADAPTER).exists():
            logger.warning("Loading the full weights of %s, and not its %s", self.hub_name or self.path, _ADAPTER)
        if self.snapshot:
            self.snapshot.move_ref()
        return [self.path / name for name in names]

    def _weight_candidates(self) -> list[str]:
        """The files that could hold or list the weights, in transformers' order of preference."""
        if (named := self.config.get("transformers_weights")) is None:
            return [WEIGHTS_FILE, WEIGHTS_INDEX]
        if not _is_inside(named) or not named.endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(
                f"transformers_weights in config.json must name a safetensors file or index in its folder, "
                f"not {checks.shown(named)}"
            )
        return [named]

    def _first_weight_file(self, candidates: Sequence[str]) -> str:
        if self.snapshot and not (self.path / candidates[0]).is_file():
            self.snapshot.fetch(candidates)
        for name in candidates:
            if (self.path / name).is_file():
                return name
        if (self.path / _ADAPTER).exists():
            raise self._adapter_refusal()
        raise ValueError(
            f"{self.hub_name or self.path} has no {candidates[0]}; only safetensors weights or GGUF can be loaded"
        )

    def _files_in_index(self, index: str) -> list[str]:
        weight_map = self.read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(map(_is_inside, weight_map.values())):
            raise ValueError(f"weight_map in {self.path / index} must name files in that folder")
        return sorted(set(weight_map.values()))

    def _adapter_refusal(self) -> ValueError:
        return ValueError(
            f"{self.hub_name or self.path} holds a PEFT adapter ({_ADAPTER}), which is not supported; "
            "merge it into its base model, and give that folder"
        )
