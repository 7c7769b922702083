"""The folders of a job's model, tokenizer and adapters."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jax_engine.core.config import EngineConfig
from jax_engine.weights.fingerprint import whole_digest
from jax_engine.weights.folder import MODEL_FILES, POOLER_FILES, TOKENIZER_FILES, ModelFolder


def model_patterns(model: ModelFolder) -> tuple[str, ...]:
    """A model's files other than its weights. A Hub model's commit stands for its pooler's, which are fetched late."""
    return MODEL_FILES if model.hub_name else (*MODEL_FILES, *POOLER_FILES)


def _source_files(folder: ModelFolder, patterns: Sequence[str]) -> list[Path]:
    """A GGUF model's small files are written anew from its header each time that it is opened."""
    if folder.gguf:
        return folder.weight_files()
    return [file for pattern in patterns for file in folder.path.glob(pattern)]


def _adapter_files(source: str, engine: EngineConfig) -> list[Path]:
    from jax_engine.weights.adapters import peft  # It imports JAX.

    folder = peft.find_peft(source, engine)
    return [folder / peft.CONFIG, folder / peft.WEIGHTS]


@dataclass(frozen=True)
class SourceFolders:
    """The folders, and the state of their files when they were opened."""

    model: ModelFolder
    tokenizer: ModelFolder
    adapters: dict[str, list[Path]]  # the files of each, by its name
    stamps: dict[Path, tuple[int, int, int]]  # inode, size and time, which change if a file is written or replaced

    @classmethod
    def open(cls, engine: EngineConfig) -> Self:
        model = ModelFolder.of_model(engine)
        tokenizer = model.tokenizer_folder(engine)
        weights = () if model.hub_name else ("*.safetensors", "*.safetensors.index.json", "weights.json")
        files = _source_files(model, (*model_patterns(model), *weights)) + _source_files(tokenizer, TOKENIZER_FILES)
        adapters = {name: _adapter_files(source, engine) for name, source in (engine.lora_modules or {}).items()}
        files += [file for of_adapter in adapters.values() for file in of_adapter]
        statuses = {file: file.stat() for file in files if file.is_file()}
        stamps = {file: (status.st_ino, status.st_size, status.st_mtime_ns) for file, status in statuses.items()}
        return cls(model, tokenizer, adapters, stamps)

    def adapter_digests(self) -> dict[str, str]:
        return {
            name: hashlib.sha256(b"".join(map(whole_digest, files))).hexdigest()
            for name, files in sorted(self.adapters.items())
        }

    def check_unchanged(self, engine: EngineConfig) -> None:
        """If a trainer saved over the model meanwhile, the output would name one model and hold another's answers."""
        if changed := self.stamps.items() ^ self.open(engine).stamps.items():
            raise ValueError(f"{min(changed)[0]} changed while the model was loading; run the command again")
