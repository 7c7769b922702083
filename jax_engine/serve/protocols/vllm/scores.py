"""/score and /rerank, which give each pair of a query and a document a number. The second sorts the documents."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import cycle
from typing import ClassVar, NamedTuple, TypeVar

from pydantic import Field

from jax_engine.api.embedding import Origin, ScoreCall, pooler_of, score_call
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import Body, Items, Json, Unsupported
from jax_engine.serve.protocols.pooling import PoolingFields, PoolingHandler

Texts = str | Items[str]


class Side(NamedTuple):
    """The queries or the documents, and the field that they came in."""

    field: str
    texts: list[str]


class PairFields(PoolingFields):
    unsupported: ClassVar[Unsupported] = {
        **PoolingFields.unsupported,
        "max_tokens_per_query": (0,),
        "max_tokens_per_doc": (0,),
        "max_chunks_per_doc": (),
        "rank_fields": ([], ["text"]),
    }

    @abstractmethod
    def sides(self) -> tuple[Side, Side]:
        """The queries and the documents."""


class ScoreBody(PairFields):
    """Queries and documents, under any of vLLM's names. One query serves every document, and several each their own."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None
    items: Texts | None = None

    def sides(self) -> tuple[Side, Side]:
        return self._side("queries", "text_1", "data_1"), self._side("documents", "text_2", "data_2", "items")

    def _side(self, *names: str) -> Side:
        given = [name for name in names if name in self.model_fields_set]
        if not given:
            raise InvalidRequestError(names[0], f"{names[0]} is missing; it may also be called {names[1]}")
        if len(given) > 1:
            raise InvalidRequestError(given[1], f"{given[1]} is another name for {given[0]}, so give only one")
        texts = getattr(self, given[0])
        return Side(given[0], [texts] if isinstance(texts, str) else texts)


class Document(Body):
    text: str


class RerankBody(PairFields):
    """A query, and the documents to sort. A top_n of 0 keeps them all."""

    query: str
    documents: str | Items[str | Document]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True

    def sides(self) -> tuple[Side, Side]:
        listed = [self.documents] if isinstance(self.documents, str) else self.documents
        texts = [item if isinstance(item, str) else item.text for item in listed]
        return Side("query", [self.query]), Side("documents", texts)


B = TypeVar("B", bound=PairFields)


class _PairHandler(PoolingHandler[B]):
    _pairs: ScoreCall

    def raw_requests(self) -> list[RawRequest]:
        instance = self.service.instance
        queries, documents = self.body.sides()
        for side in (queries, documents):
            if not side.texts:
                raise InvalidRequestError(side.field, f"{side.field} is empty")

        def build(origin: Origin) -> list[Request]:
            fields = queries.field, documents.field
            self._pairs = score_call(instance, queries.texts, documents.texts, self.body.params(), origin, fields)
            return self._pairs.requests

        if pooler_of(instance).task == "score":
            prompts = [[query, document] for query, document in zip(cycle(queries.texts), documents.texts)]
        else:
            prompts = [[text] for text in queries.texts + documents.texts]
        return [self.body.raw_pooling_request(documents.field, prompts, build)]

    def _scores(self, answers: Sequence[Sequence[Update]]) -> list[float]:
        return self._pairs.scores(self.service.pooled(answers))


class ScoreHandler(_PairHandler[ScoreBody]):
    path = "/v1/score"
    other_paths = ("/score",)
    body_type = ScoreBody
    id_prefix = "score-"

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        scores = enumerate(self._scores(answers))
        data = [{"index": index, "object": "score", "score": score} for index, score in scores]
        return {**self.shared_fields(), "object": "list", "data": data}


class RerankHandler(_PairHandler[RerankBody]):
    path = "/v1/rerank"
    other_paths = ("/v2/rerank", "/rerank")
    body_type = RerankBody
    id_prefix = "rerank-"

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        scores = self._scores(answers)
        _, documents = self.body.sides()
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.body.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best_first]
        if self.body.return_documents:
            for result in results:
                result["document"] = {"text": documents.texts[result["index"]]}
        return {**self.shared_fields(), "results": results}
