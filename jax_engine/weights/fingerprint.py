"""Tells whether two folders hold the same model, by their contents, since a folder may be moved or written over.

Batch results store these digests, so changing how one is computed needs a new version of their format.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jax_engine.weights.folder import ModelFolder

_SAMPLED_FILES = (
    *("config.json", "generation_config.json", "*.safetensors", "weights.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
# A sampled digest reads all of a file up to this size. Of a larger one, it reads one sample in every stride of bytes.
_READ_WHOLE_BYTES = 2**26
_STRIDE = 2**20
_SAMPLE = 2**12
_HASHING_THREADS = 8  # One thread hashes more slowly than a fast disk reads.


def file_digests(folder: ModelFolder, patterns: Sequence[str]) -> dict[str, str]:
    """A digest of each small file that matches a pattern, by the file's name."""
    files = folder.read_files(patterns)
    return {name: hashlib.sha256(files[name]).hexdigest()[:16] for name in sorted(files)}


def weights_digest(folder: ModelFolder) -> str:
    """A digest of every byte, since a fine-tune may change only a few small tensors. A Hub model's is its commit."""
    if folder.hub_version:
        return folder.hub_version
    # A saved checkpoint's index has a checksum for every array, and loading checks each.
    files = [folder.path / "weights.json"] if folder.is_saved else folder.weight_files()
    with ThreadPoolExecutor(_HASHING_THREADS) as readers:
        return hashlib.sha256(b"".join(readers.map(whole_digest, files))).hexdigest()


def whole_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def sampled_digest(folder: ModelFolder) -> str:
    """A quicker digest, of samples of the model's files.

    It serves a host that reads only its shards of the weights, and batch results of format 1.
    """
    if folder.hub_version:
        return folder.hub_version
    files = [path for pattern in _SAMPLED_FILES for path in folder.path.glob(pattern) if path.is_file()]
    files = folder.weight_files() if folder.gguf else files
    return hashlib.sha256(b"".join(sorted(map(_samples_digest, files)))).hexdigest()


def _samples_digest(path: Path) -> bytes:
    """Every tensor that is at least a stride long has a sample in it."""
    size = path.stat().st_size
    digest = hashlib.sha256(b"%d " % size)
    length = _STRIDE if size <= _READ_WHOLE_BYTES else _SAMPLE
    with path.open("rb") as file:
        for offset in range(0, size, _STRIDE):
            file.seek(offset)
            digest.update(file.read(length))
    return digest.digest()
