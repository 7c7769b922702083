"""Generation as a stage of Ray Data, with the column names of Ray's own vLLM stage."""

import logging
import math
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, NamedTuple

from jax_engine.api.llm import LLM
from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.structure import StructuredOutputsParams

__all__ = ["Generate"]

logger = logging.getLogger(__name__)

_PROMPT_COLUMNS = {"prompt": "prompt", "tokenized_prompt": "prompt_token_ids"}
_LARGEST_EXACT = 2**53  # A larger integer, such as a seed, may have lost its last digits in a column of floats.


class _Answer(NamedTuple):
    """One row's result. If the row failed, `error` says why and `field` names the field at fault."""

    text: str
    tokens: list[int]
    error: str = ""
    field: str = ""


def _python_value(cell: object) -> Any:
    """Undoes what a table does to a value. Null, NaN and NA become None, and whole floats become integers."""
    value = checks.plain(cell)
    if isinstance(value, Mapping):  # Arrow gives a row every key that any row has.
        return {key: item for key, raw in value.items() if (item := _python_value(raw)) is not None}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _python_value(item) for item in value]
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return int(value) if value.is_integer() and abs(value) < _LARGEST_EXACT else value
    pandas = sys.modules.get("pandas")  # A cell can hold pandas' NA only if pandas has been imported.
    return None if pandas and (value is pandas.NA or value is pandas.NaT) else value


def _checked_dict(name: str, cell: object, declaration: type) -> dict[str, Any]:
    """Checks that the cell is a dict whose keys are all fields of the dataclass `declaration`."""
    if not isinstance(cell, dict):
        raise InvalidRequestError(name, f"{name} must be a dict, not {checks.shown(cell)}")
    known = {field.name for field in fields(declaration)}
    if unknown := [key for key in cell if key not in known]:
        raise InvalidRequestError(str(unknown[0]), f"{checks.shown(unknown[0])} in {name} is not supported")
    return cell


def _token_id(key: object) -> object:
    """Converts a key of logit_bias, which is a string if it comes from an Arrow struct."""
    with suppress(ValueError):
        key = float(key) if isinstance(key, str) else key
    return _python_value(key)


def _logit_bias(cell: object) -> object:
    """Converts the cell to a dict by token id. An Arrow map arrives as a list of pairs."""
    pairs = list(cell.items()) if isinstance(cell, dict) else cell
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return cell
    if not all(isinstance(_token_id(id), int) for id, _ in pairs):
        raise InvalidRequestError("logit_bias", f"the keys of logit_bias must be token ids, not {checks.shown(cell)}")
    return {_token_id(id): bias for id, bias in pairs if bias is not None}


def _sampling_params(cell: object, defaults: SamplingParams) -> SamplingParams:
    options = {} if cell is None else _checked_dict("sampling_params", cell, SamplingParams)
    if "logit_bias" in options:
        options["logit_bias"] = _logit_bias(options["logit_bias"])
    structure = _checked_dict("structured_outputs", options.pop("structured_outputs", {}), StructuredOutputsParams)
    if structure:
        if isinstance(structure.get("json"), Mapping):
            raise InvalidRequestError(
                "structured_outputs.json",
                "structured_outputs.json must be a JSON string, since Arrow merges the keys of all rows",
            )
        options["structured_outputs"] = StructuredOutputsParams(**structure)
    params = replace(defaults, **options)
    if params.n != 1:
        message = f"n must be 1, not {checks.shown(params.n)}, since a row has one answer; repeat the row"
        raise InvalidRequestError("n", message)
    return params


class Generate:
    """A stage for `Dataset.map_batches`. Each worker loads the model once, with the `settings` of `LLM`.

    It reads `prompt` or `tokenized_prompt`, and `sampling_params`, whose keys overrule the argument of that name. It
    adds `generated_text`, `generated_tokens`, `num_generated_tokens` and `__inference_error__`, which says why a row
    failed and is otherwise empty. `__inference_error_param__` then names the field at fault, if there is one.
    """

    def __init__(
        self, model: str | os.PathLike[str], sampling_params: SamplingParams | None = None, **settings: Any
    ) -> None:
        if settings.get("seed") is not None:
            raise ValueError("seed is not supported, since Ray deals out the rows; give each one in sampling_params")
        self._llm = LLM(model, **settings)
        self._defaults = sampling_params or self._llm.get_default_sampling_params()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not any(name in batch for name in _PROMPT_COLUMNS):
            raise ValueError(f"the rows need a column prompt or tokenized_prompt, and have {checks.shown(list(batch))}")
        columns = [name for name in (*_PROMPT_COLUMNS, "sampling_params") if name in batch]
        cells_by_row = zip(*(batch[name] for name in columns), strict=True)
        rows = [dict(zip(columns, cells, strict=True)) for cells in cells_by_row]
        # Each row is a separate call to `generate`, so a bad row fails alone. The engine still batches them.
        with ThreadPoolExecutor(2 * self._llm.config.max_num_seqs) as threads:
            answers = list(threads.map(self._answer, rows))
        return {
            **batch,
            "generated_text": [answer.text for answer in answers],
            "generated_tokens": [answer.tokens for answer in answers],
            "num_generated_tokens": [len(answer.tokens) for answer in answers],
            "__inference_error__": [answer.error for answer in answers],
            "__inference_error_param__": [answer.field for answer in answers],
        }

    def _answer(self, cells: Mapping[str, Any]) -> _Answer:
        """Answers one row, or returns its error. If the engine has stopped, this raises and Ray fails the task."""
        try:
            row = _python_value(cells)
            prompt = {field: row.get(column) for column, field in _PROMPT_COLUMNS.items()}
            params = _sampling_params(row.get("sampling_params"), self._defaults)
            answer = self._llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]
        except InvalidRequestError as error:
            field = "tokenized_prompt" if error.field == "prompt_token_ids" else error.field
            refusal = error.renamed(field) if field else error
            return _Answer("", [], refusal.message.removeprefix("prompt 0: "), field or "")
        except EngineStoppedError:
            raise
        except Exception:
            logger.exception("A row failed by a fault of jax-engine's")
            return _Answer("", [], "internal error; see the worker's log")
        if answer.finish_reason == "error":
            return _Answer("", [], str(answer.stop_reason))
        return _Answer(answer.text, answer.token_ids)
