"""Tells whether two folders hold the same model. Batch results store it, so a change needs a new format of theirs."""

import hashlib
import os
from pathlib import Path

from jax_engine.model.folder import ModelFolder

_MODEL_FILES = (
    *("config.json", "generation_config.json", "*.safetensors", "weights.json"),  # The last has Orbax's checksums.
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
_READ_WHOLE, _STRIDE, _SAMPLE = 2**26, 2**20, 2**12


def fingerprint(folder: ModelFolder) -> str:
    """Of the contents, since a folder may be moved, or overwritten by a later checkpoint."""
    if folder.hub_name:
        return folder.path.name  # A snapshot's folder is named for its commit.
    files = (path for pattern in _MODEL_FILES for path in folder.path.glob(pattern) if path.is_file())
    return hashlib.sha256(b"".join(sorted(map(_sampled_digest, files)))).hexdigest()


def _sampled_digest(path: Path) -> bytes:
    """Large weights would take minutes to read whole. The samples reach every tensor of a stride or more."""
    size = path.stat().st_size
    digest, length = hashlib.sha256(b"%d " % size), _STRIDE if size <= _READ_WHOLE else _SAMPLE
    with path.open("rb") as file:
        for offset in range(0, size, _STRIDE):
            digest.update(os.pread(file.fileno(), length, offset))
    return digest.digest()
