"""Generation as a stage of Ray Data, with the column names of Ray's own vLLM stage."""

import os
from collections.abc import Mapping
from dataclasses import fields
from itertools import chain
from typing import Any

import numpy as np

from jax_engine.api.llm import LLM
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.serve.batch.lines import SIMPLE_PROMPT_TOKENS
from jax_engine.serve.batch.tables.cells import json_value
from jax_engine.serve.batch.tables.options import RowOptions
from jax_engine.serve.batch.tables.parquet import arrow_columns
from jax_engine.serve.batch.tables.runner import RowRunner
from jax_engine.serve.batch.tables.task import Answer, Task, check_schema, check_unused

__all__ = ["Generate"]

# A table may already have these columns of a task. The stage replaces the first two, and does not write the third.
_REPLACED_OR_OMITTED = ("generated_text", "num_generated_tokens", "finish_reason")
_IMAGE_KEYS = ("image", "image_pil")


class Generate:
    """A stage for `Dataset.map_batches`. Each worker loads the model once, with the `settings` of `LLM`.

    It reads `prompt`, `tokenized_prompt` or `messages`, and `sampling_params`, whose keys overrule the argument of that
    name. It adds `generated_text`, `generated_tokens`, `num_generated_tokens` and `__inference_error__`, which says why
    a row failed and is otherwise empty. `__inference_error_param__` then names the field at fault, if there is one.

    `settings` may also hold what `jax-engine batch` takes for a table: `prompt_template`, `system_prompt`,
    `json_schema`, `raw`, `output_prefix`, `adapter` and `truncate_prompt_tokens`.
    """

    def __init__(
        self, model: str | os.PathLike[str], sampling_params: SamplingParams | None = None, **settings: Any
    ) -> None:
        if settings.get("seed") is not None:
            raise ValueError("seed is not supported, since Ray deals out the rows; give each one in sampling_params")
        self._options = RowOptions(**{name: settings.pop(name) for name in RowOptions.names() if name in settings})
        check_schema(self._options)
        if self._options.adapter:
            settings["lora_modules"] = self._options.with_adapter(settings.get("lora_modules"))
        given = fields(SamplingParams) if sampling_params else ()
        self._defaults = {field.name: getattr(sampling_params, field.name) for field in given}
        self._llm = LLM(model, **settings)
        if self._llm._instance.pooler:
            self._llm.close()
            raise ValueError(f"{model} gives embeddings or scores, and this stage needs a model that generates")

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A bad row fails alone. If the engine has stopped, this raises and Ray fails the task."""
        instance = self._llm._instance
        tokens = SIMPLE_PROMPT_TOKENS if self._options.needs_table else SamplingParams().max_tokens or 0
        chat = self._llm._chat_settings
        task = Task(self._options, list(batch), instance.tokenizer, chat, self._defaults, prompt_tokens=tokens)
        task.start(instance, date=None)
        prefix = self._options.output_prefix or ""
        kinds = {name: kind for name, kind in task.kinds.items() if name not in _REPLACED_OR_OMITTED}
        check_unused([prefix + name for name in kinds], list(batch), "output_prefix")
        cells_by_row = zip(*(map(_cell, batch[name]) for name in task.needed), strict=True)
        rows = (dict(zip(task.needed, cells, strict=True)) for cells in cells_by_row)
        ended = dict(chain.from_iterable(RowRunner(instance, task, seed=None).answers(enumerate(rows))))
        answers = [ended[position] for position in range(len(ended))]
        # Ray would infer each batch's types from its values, and lose empty lists where it joins the batches.
        typed = arrow_columns([answer.cells for answer in answers], kinds)
        columns = dict(zip(kinds, typed, strict=True)) | _ray_columns(answers)
        return {**batch, **{prefix + name: cells for name, cells in columns.items()}}


def _cell(value: object) -> Any:
    """As JSON's values, except for an image in a message, which may be a PIL image, an array or bytes."""
    if isinstance(value, Mapping):
        return {key: item if key in _IMAGE_KEYS and _is_image(item) else _cell(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        return list(map(_cell, value))
    return json_value(value)


def _is_image(value: object) -> bool:
    return isinstance(value, bytes | np.ndarray) or hasattr(value, "getbands")  # Pillow need not be imported.


def _ray_columns(answers: list[Answer]) -> dict[str, list[Any]]:
    tokens = [list(answer.update.token_ids) if answer.cells and answer.update else [] for answer in answers]
    return {
        "generated_text": [answer.cells.get("generated_text", "") for answer in answers],
        "generated_tokens": tokens,
        "num_generated_tokens": list(map(len, tokens)),
        "__inference_error__": [answer.error or "" for answer in answers],
        "__inference_error_param__": [answer.field or "" for answer in answers],
    }
