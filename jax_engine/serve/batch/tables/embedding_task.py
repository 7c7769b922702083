"""What a job asks about each row if its model gives embeddings: the vector of the filled template."""

from collections.abc import Collection, Mapping
from typing import Any

from jax_engine.api.embedding import Origin, PoolingParams, embedding_call
from jax_engine.api.instance import ModelInstance
from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.serve.batch.tables.cells import Cells, Kind
from jax_engine.serve.batch.tables.options import RowOptions
from jax_engine.serve.batch.tables.task import Answer
from jax_engine.serve.batch.tables.template import PromptTemplate


class EmbeddingTask:
    """It has the interface of `Task`, and raises ValueError for an option that only a model that generates takes."""

    def __init__(self, options: RowOptions, columns: Collection[str], defaults: Mapping[str, Any]) -> None:
        given = {"system_prompt": options.system_prompt, "json_schema": options.json_schema, **defaults}
        if flags := [f"--{name.replace('_', '-')}" for name, value in given.items() if value is not None]:
            raise ValueError(f"this model gives embeddings, so it does not take {', '.join(flags)}")
        if not options.prompt_template:
            raise ValueError("this model gives embeddings; name the text's column, as in --prompt-template '{prompt}'")
        self._template = PromptTemplate(options.prompt_template)
        self._adapter_name = options.adapter or ""
        self._params = PoolingParams(truncate_prompt_tokens=options.truncate_prompt_tokens)
        self.needed = self._template.columns(columns)
        self.kinds: dict[str, Kind] = {"embedding": "vector"}

    def start(self, instance: ModelInstance, date: str | None) -> None:
        """Raises for an option that would fail every row."""
        self._origin = Origin(adapter=instance.adapters.get(self._adapter_name))
        self._call = embedding_call(instance, [], self._params)

    def request(self, row: Cells, seed: int) -> Request:
        text = self._template.fill(self.needed, row).text
        return self._call.another_request(text, self._origin, "prompt")

    def answer(self, update: Update) -> Answer:
        assert update.pooled is not None
        return Answer({"embedding": self._call.embedding(update.pooled).tolist()})
