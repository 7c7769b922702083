"""The tokenizer's files as a zip, which a gateway on another machine fetches with GetTokenizer."""

import hashlib
import io
import zipfile
from collections.abc import Mapping

from jax_engine.serve.generated.smg_common_pb2 import GetTokenizerChunk

_CHUNK_BYTES = 2**16


def tokenizer_chunks(files: Mapping[str, bytes]) -> list[GetTokenizerChunk]:
    """The zip holds no dates, so replicas of one model report one digest."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    chunks = [GetTokenizerChunk(data=data[start : start + _CHUNK_BYTES]) for start in range(0, len(data), _CHUNK_BYTES)]
    chunks[-1].sha256 = hashlib.sha256(data).hexdigest()
    return chunks
