"""The folders of a job's model and tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jax_engine.core.config import EngineConfig
from jax_engine.weights.folder import MODEL_FILES, TOKENIZER_FILES, ModelFolder


@dataclass(frozen=True)
class SourceFolders:
    """The folders, and the state of their files when they were opened."""

    model: ModelFolder
    tokenizer: ModelFolder
    stamps: dict[Path, tuple[int, int, int]]  # inode, size and time, which change if a file is written or replaced

    @classmethod
    def open(cls, engine: EngineConfig) -> Self:
        model = ModelFolder.of_model(engine)
        tokenizer = model.tokenizer_folder(engine)
        weights = () if model.hub_name else ("*.safetensors", "*.safetensors.index.json", "weights.json")
        files = [file for pattern in (*MODEL_FILES, *weights) for file in model.path.glob(pattern)]
        files += [file for pattern in TOKENIZER_FILES for file in tokenizer.path.glob(pattern)]
        statuses = {file: file.stat() for file in files if file.is_file()}
        stamps = {file: (status.st_ino, status.st_size, status.st_mtime_ns) for file, status in statuses.items()}
        return cls(model, tokenizer, stamps)

    def check_unchanged(self, engine: EngineConfig) -> None:
        """If a trainer saved over the model meanwhile, the output would name one model and hold another's answers."""
        if changed := self.stamps.items() ^ self.open(engine).stamps.items():
            raise ValueError(f"{min(changed)[0]} changed while the model was loading; run the command again")
