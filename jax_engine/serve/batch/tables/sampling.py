"""Reads the sampling options that a row has of its own."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.structure import StructuredOutputsParams
from jax_engine.serve.batch.tables.cells import Cells, find_columns, is_blank, listed, restored
from jax_engine.serve.batch.tables.prompts import structured_cell
from jax_engine.serve.protocols.bodies import SamplingFields

# The other fields with which a line of a file of requests changes its answer.
_REFUSED_FIELDS = (
    *("tools", "tool_choice", "response_format", "reasoning_effort", "chat_template_kwargs", "max_completion_tokens"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens", "truncate_prompt_tokens", "echo"),
)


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
    return restored(checks.plain(key))


def _logit_bias(cell: object) -> object:
    """Converts the cell to a dict by token id. An Arrow map arrives as a list of pairs."""
    pairs = list(cell.items()) if isinstance(cell, dict) else cell
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return cell
    if not all(isinstance(_token_id(id), int) for id, _ in pairs):
        raise InvalidRequestError("logit_bias", f"the keys of logit_bias must be token ids, not {checks.shown(cell)}")
    return {_token_id(id): bias for id, bias in pairs if bias is not None}


def _nested_options(cell: object) -> dict[str, Any]:
    is_json = isinstance(cell, str) and cell.lstrip().startswith("{")
    value = structured_cell("sampling_params", cell) if is_json else restored(cell)
    options = _checked_dict("sampling_params", value, SamplingParams)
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
    return options


class SamplingColumns:
    """The column `sampling_params`. If the rows are `requests`, also each column that is named as a line's field."""

    def __init__(self, columns: Collection[str], requests: bool) -> None:
        self._nested = find_columns(["sampling_params"], columns).get("sampling_params")
        self._flat = find_columns(SamplingFields.model_fields, columns) if requests else {}
        self.model = find_columns(["model"], columns).get("model") if requests else None
        self.names = [name for name in (self._nested, *self._flat.values(), self.model) if name]
        if requests and (refused := find_columns((*_REFUSED_FIELDS, *SamplingFields.unsupported), columns)):
            raise ValueError(
                f"the column {listed(refused.values())} is a field of a request that a table's rows do not take. "
                "Run the requests from JSONL to JSONL, or give a prompt template, for which it is only data"
            )

    def read(self, row: Cells) -> dict[str, Any]:
        """Arguments of `SamplingParams`."""
        nested = row.get(self._nested) if self._nested else None
        options = {} if is_blank(nested) else _nested_options(nested)
        cells = ((name, row.get(column)) for name, column in self._flat.items())
        if sent := {name: restored(cell) for name, cell in cells if not is_blank(cell)}:
            params = SamplingFields.read(sent).params({})
            options |= {name: getattr(params, name) for name in sent}
        return options
