"""The tokenizer as a gateway on another machine fetches it."""

import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

from jax_engine.serve.generated.smg_common_pb2 import GetTokenizerChunk

_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    *("config.json", "generation_config.json"),
)
_CHUNK_BYTES = 2**16


@cache
def tokenizer_chunks(folder: Path) -> list[GetTokenizerChunk]:
    """The zip holds no dates, so replicas of one model report one digest."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in _FILES:
            if (folder / name).is_file():
                archive.writestr(zipfile.ZipInfo(name), (folder / name).read_bytes(), zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    chunks = [GetTokenizerChunk(data=data[start : start + _CHUNK_BYTES]) for start in range(0, len(data), _CHUNK_BYTES)]
    chunks[-1].sha256 = hashlib.sha256(data).hexdigest()
    return chunks
