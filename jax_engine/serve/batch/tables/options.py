"""The options of a job on a table. `jax-engine batch` has them all as flags, and the Ray stage has `RowOptions`."""

import codecs
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_engine.core import checks
from jax_engine.core.config import EngineConfig
from jax_engine.core.request.structure import StructuredOutputsParams, check_structure
from jax_engine.core.settings import INT32_MAX, Settings, between, one_of, setting
from jax_engine.serve.batch.tables.template import PromptTemplate

FORMATS = ("jsonl", "csv", "tsv", "parquet")
_BY_SUFFIX = {f".{name}": name for name in FORMATS}
_BY_SUFFIX |= {".json": "jsonl", ".ndjson": "jsonl", ".tab": "tsv", ".pq": "parquet"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_ARCHIVES = (".gz", ".zip", ".bz2", ".xz", ".zst")
_MAX_TEXT_CHARACTERS = 2**24


def _text(name: str, value: Any) -> str:
    return checks.text(name, value, _MAX_TEXT_CHARACTERS)


def _template(name: str, value: Any) -> str:
    PromptTemplate(_text(name, value))
    return value


def _schema(name: str, value: Any) -> str:
    """Takes a schema, its JSON, a file of that, or a pydantic class. It returns JSON, which keeps the fields' order."""
    if isinstance(value, str | os.PathLike):
        is_json = isinstance(value, str) and value.lstrip().startswith("{")
        try:
            value = json.loads(str(value) if is_json else Path(value).expanduser().read_bytes())
        except OSError as error:
            raise ValueError(f"{name} {checks.shown(value)} is neither JSON nor a file: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict | type):
        raise ValueError(f"{name} must be a JSON object, not {checks.shown(value)}")
    try:
        return check_structure(StructuredOutputsParams(json=value)).text
    except checks.InvalidRequestError as error:
        raise error.renamed(name) from None


@dataclass(frozen=True, kw_only=True)
class RowOptions(Settings):
    """What is asked about each row."""

    prompt_template: str | None = setting(None, "each row's message, where {name} is a column's cell", str, _template)
    system_prompt: str | None = setting(None, "a system message for every row", str, _text)
    json_schema: str | None = setting(None, "JSON or its file; the answer's fields become columns", str, _schema)
    raw: bool = setting(False, "continue the filled template as it is, with no chat template", bool)
    output_prefix: str | None = setting(None, "put this before the names of the new columns", str)
    adapter: str | None = setting(None, "a LoRA adapter: its folder, its Hub name or its name in lora_modules", str)
    truncate_prompt_tokens: int | None = setting(
        None, "cut a longer prompt to this many tokens; -1 keeps as many as fit", int, between(-1, INT32_MAX)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.raw and self.prompt_template is None:
            raise ValueError("raw needs a prompt template; a column of prompts is continued as it is without one")
        if self.raw and self.system_prompt is not None:
            raise ValueError("a raw prompt has no system message; put that text in the prompt template")

    @property
    def needs_table(self) -> bool:
        """The other options also serve a file of requests."""
        return any((self.prompt_template, self.system_prompt, self.json_schema, self.output_prefix))

    @property
    def line_defaults(self) -> dict[str, Any]:
        """Those other options, as fields of a request."""
        fields = {"model": self.adapter, "truncate_prompt_tokens": self.truncate_prompt_tokens}
        return {name: value for name, value in fields.items() if value is not None}

    def with_adapter(self, lora_modules: object) -> dict[str | None, Any]:
        """The setting `lora_modules`, in any of its forms, with `adapter` among them."""
        checked, problems = EngineConfig.check_each({"lora_modules": lora_modules})
        if problems:
            raise ValueError(problems[0])
        return {self.adapter: self.adapter, **(checked.get("lora_modules") or {})}


def _encoding(name: str, value: Any) -> str:
    try:
        "".encode(value)
    except LookupError:
        raise ValueError(f"{name} must be an encoding such as cp1252 or utf-16, not {checks.shown(value)}") from None
    return codecs.lookup(value).name


def _delimiter(name: str, value: Any) -> str:
    character = "\t" if value in ("tab", "\\t") else value
    if len(character) != 1 or character in '"\r\n':
        raise ValueError(f"{name} must be one character that is no quote, or the word tab, not {checks.shown(value)}")
    return character


def _format(path: str) -> str | None:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _WORKBOOKS:
        raise ValueError(f"{path} is a workbook, which is not supported; use CSV, TSV, Parquet or JSONL")
    if suffix in _ARCHIVES:
        raise ValueError(f"{path} is compressed, which is not supported; use a pipe, with - as the file")
    return _BY_SUFFIX.get(suffix)


@dataclass(frozen=True, kw_only=True)
class FileOptions(Settings):
    """How the input is read and the output is written."""

    input_format: str | None = setting(None, f"{', '.join(FORMATS)}; unset, by the suffix", str, one_of(*FORMATS))
    output_format: str | None = setting(None, "the same; unset, by the suffix or as the input", str, one_of(*FORMATS))
    encoding: str = setting("utf-8", "of an input that is text", str, _encoding)
    delimiter: str | None = setting(None, "of a CSV input; unset, a comma, semicolon, tab or bar", str, _delimiter)

    def formats(self, input: str, output: str) -> tuple[str, str]:
        """The input's and the output's."""
        input_format = self.input_format or _format(input) or ("csv" if self.delimiter else "jsonl")
        if self.delimiter and input_format not in ("csv", "tsv"):
            raise ValueError(f"--delimiter is for CSV, and {input} is read as {input_format}")
        return input_format, self.output_format or _format(output) or input_format
