"""/v1/embeddings."""

import base64
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from jax_engine.api.embedding import EmbeddingCall, Origin, embedding_call
from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import Items, Json, TokenIds, Unsupported
from jax_engine.serve.protocols.pooling import PoolingFields, PoolingHandler


class EmbeddingBody(PoolingFields):
    """One input or several, each as text or as token ids."""

    unsupported: ClassVar[Unsupported] = {
        **PoolingFields.unsupported,
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    input: str | TokenIds | Items[str] | Items[TokenIds]
    encoding_format: Literal["float", "base64"] = "float"

    def inputs(self) -> list[Any]:
        given: Any = self.input
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        return [given] if is_one else given


class EmbeddingHandler(PoolingHandler[EmbeddingBody]):
    path = "/v1/embeddings"
    body_type = EmbeddingBody
    id_prefix = "embd-"

    _embeddings: EmbeddingCall

    def raw_requests(self) -> list[RawRequest]:
        return [self.body.raw_pooling_request("input", [[item] for item in self.body.inputs()], self._build)]

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        vectors = map(self._embeddings.embedding, self.service.pooled(answers))
        data = (
            {"index": index, "object": "embedding", "embedding": self._encoded(vector)}
            for index, vector in enumerate(vectors)
        )
        return {**self.shared_fields(), "object": "list", "data": data}

    def _build(self, origin: Origin) -> list[Request]:
        self._embeddings = embedding_call(self.service.instance, self.body.inputs(), self.body.params(), origin)
        return self._embeddings.requests

    def _encoded(self, vector: np.ndarray) -> object:
        if self.body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()
