"""The prompt template, which a row's cells fill."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.batch.tables.cells import as_text, find_columns, is_blank, listed, restored
from jax_engine.text.chat_template import RenderedChat

_PIECE = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+")
_BRACES = "write a column as {name}, and a brace that is only text as {{ or }}"


class PromptTemplate:
    """Text in which {name} stands for a row's cell. It is split once, so nothing in a cell is read as its syntax."""

    def __init__(self, source: str) -> None:
        self._names: list[str] = []  # in order, with repeats
        texts: list[list[str]] = [[]]
        for piece in _PIECE.findall(source):
            if piece in ("{", "}"):
                raise ValueError(f"the prompt template has a {piece} with no partner; {_BRACES}")
            if piece in ("{{", "}}"):
                texts[-1].append(piece[0])
            elif piece.startswith("{"):
                self._names.append(piece[1:-1])
                texts.append([])
            else:
                texts[-1].append(piece)
        self._texts = list(map("".join, texts))  # those before, between and after the names
        if not self._names:
            raise ValueError(f"the prompt template {checks.shown(source)} names no column; {_BRACES}")

    def columns(self, available: Collection[str]) -> list[str]:
        """The table's column for each of the template's names."""
        found = find_columns(self._names, available)
        if missing := [name for name in dict.fromkeys(self._names) if name not in found]:
            raise ValueError(
                f"the prompt template needs the column {listed(missing)}, but the table has {listed(available)}; "
                + _BRACES
            )
        return [found[name] for name in self._names]

    def fill(self, columns: list[str], row: Mapping[str, Any]) -> RenderedChat:
        """The result knows which characters are the cells', so that those cannot spell a special token."""
        cells = [row.get(column) for column in columns]
        if all(map(is_blank, cells)):
            raise InvalidRequestError(columns[0], f"the row has nothing in {listed(dict.fromkeys(columns))}")
        text = template_text = self._texts[0]
        for cell, following in zip(cells, self._texts[1:], strict=True):
            # A column of integers is stored as floats once it has a gap, which must not change the other prompts.
            spelt = as_text(restored(cell) if isinstance(cell, float) else cell)
            text += spelt + following
            template_text += "\0" * len(spelt) + following
        return RenderedChat(text, template_text, template="")
