"""The columns that a JSON schema's fields become."""

import json
from collections.abc import Mapping
from typing import Any

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.batch.tables.cells import Cells, Kind, as_json

_SCALARS: dict[str, Kind] = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
_LISTS: dict[str, Kind] = {"string": "texts", "integer": "integers", "number": "numbers", "boolean": "booleans"}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_MAX_REFERENCES = 16  # in a chain, which may be a cycle


def _resolved(node: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follows references, and looks inside a choice between one schema and null, as pydantic writes them."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(node, Mapping):
            break
        options = node.get("anyOf") or node.get("oneOf") or node.get("allOf")
        others = [option for option in options if option != {"type": "null"}] if isinstance(options, list) else []
        if "properties" in node:
            return node
        if isinstance(reference := node.get("$ref"), str):
            node = root
            for key in reference.split("/")[1:]:
                node = node.get(key) if isinstance(node, Mapping) else None
        elif len(others) == 1:
            node = others[0]
        else:
            return node
    return {}


def _type_name(node: Mapping[str, Any]) -> str:
    """The one type other than null that a schema allows, or "" if there are several."""
    values = [node["const"]] if "const" in node else node.get("enum")
    implied = [_TYPE_NAMES.get(type(value), "") for value in values] if isinstance(values, list) else []
    declared = node.get("type", implied)
    names = set(map(str, declared if isinstance(declared, list) else [declared])) - {"null"}
    if names == {"integer", "number"}:
        return "number"
    return names.pop() if len(names) == 1 else ""


def _kind(node: Any, root: Mapping[str, Any]) -> Kind:
    node = _resolved(node, root)
    if _type_name(node) == "array" and "prefixItems" not in node:
        return _LISTS.get(_type_name(_resolved(node.get("items"), root)), "text")
    return _SCALARS.get(_type_name(node), "text")


def _typed(value: Any, kind: Kind) -> Any:
    """Raises OverflowError for a number that its column cannot hold."""
    if value is None or kind not in ("integer", "integers", "number", "numbers"):
        return value
    if isinstance(value, list):
        return [_typed(item, kind) for item in value]
    if kind.startswith("number"):
        return float(value)
    if abs(value) > checks.INT64_MAX:
        raise OverflowError
    return int(value)


class SchemaFields:
    """The top-level properties of a schema. One that describes no object has none, and only shapes the text."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        properties = _resolved(schema, schema).get("properties")
        nodes = properties if isinstance(properties, Mapping) else {}
        self.kinds = {name: _kind(node, schema) for name, node in nodes.items()}

    def cells(self, text: str, finish_reason: str | None) -> Cells:
        """An answer's value for each field. It raises InvalidRequestError if the answer cannot fill them."""
        try:
            answer = json.loads(text)
        except (ValueError, RecursionError):
            cause = "max_tokens or the context" if finish_reason == "length" else "a stop string"
            raise InvalidRequestError(None, f"the answer is not whole JSON, since {cause} cut it short") from None
        values = answer if isinstance(answer, dict) else {}
        try:
            cells = {name: _typed(values.get(name), kind) for name, kind in self.kinds.items()}
            json.dumps(cells, allow_nan=False)
            as_json(cells).encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(None, "the answer escapes half of a character") from None
        except (OverflowError, ValueError):
            raise InvalidRequestError(None, "the answer has a number that does not fit in 64 bits") from None
        return cells
