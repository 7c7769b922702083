"""Finds the columns that make up a row's prompt, and reads them."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.batch.tables.cells import Cells, find_columns, is_blank, listed, restored
from jax_engine.serve.batch.tables.options import RowOptions
from jax_engine.serve.batch.tables.template import PromptTemplate

_PROMPT_COLUMNS = ("tokenized_prompt", "prompt", "messages")  # A row's prompt is the first of these that it has.


class RowPrompt(NamedTuple):
    """Text, a filled template or token ids, or with `is_chat` a list of messages. It has not been validated."""

    field: str  # what an error calls it
    content: Any
    is_chat: bool = False


def structured_cell(name: str, cell: Any) -> Any:
    """A list or an object, which a CSV holds as its JSON."""
    try:
        return restored(json.loads(cell) if isinstance(cell, str) else cell)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(name, f"{name} is text that is not valid JSON: {error}") from None


class PromptColumns:
    """It raises ValueError for a table that lacks them."""

    def __init__(self, options: RowOptions, columns: Collection[str]) -> None:
        self._template = PromptTemplate(options.prompt_template) if options.prompt_template else None
        self._system = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
        if self._template:
            self.names = self._template.columns(columns)
            self.is_always_chat = self.may_chat = not options.raw
            return
        self._found = find_columns(_PROMPT_COLUMNS, columns)
        if not self._found:
            raise ValueError(
                f"the table has no column prompt, but {listed(columns)}; "
                "say what to ask about each row with a prompt template, in which {name} is a column"
            )
        self.names = list(self._found.values())
        self.is_always_chat = bool(self._system) or list(self._found) == ["messages"]
        self.may_chat = bool(self._system) or "messages" in self._found

    def read(self, row: Cells) -> RowPrompt:
        if self._template:
            filled = self._template.fill(self.names, row)
            return self._message(filled.text) if self.is_always_chat else RowPrompt("prompt", filled)
        for name, column in self._found.items():
            cell = row.get(column)
            if name == "prompt" and cell not in (None, ""):
                if not isinstance(cell, str):
                    raise InvalidRequestError(name, f"prompt must be a string, not {checks.shown(cell)}")
                return self._message(cell) if self._system else RowPrompt(name, cell)
            if not is_blank(cell):
                return self._list(name, structured_cell(name, cell))
        raise InvalidRequestError("prompt", f"the row has nothing in {listed(self.names)}")

    def _message(self, text: str) -> RowPrompt:
        return RowPrompt("prompt", [*self._system, {"role": "user", "content": text}], is_chat=True)

    def _list(self, name: str, items: Any) -> RowPrompt:
        if not isinstance(items, list):
            raise InvalidRequestError(name, f"{name} must be a list, not {checks.shown(items)}")
        if name == "messages":
            return RowPrompt(name, [*self._system, *items], is_chat=True)
        if self._system:
            raise InvalidRequestError(name, f"{name} cannot follow a system prompt; give the text as prompt")
        return RowPrompt(name, items)
