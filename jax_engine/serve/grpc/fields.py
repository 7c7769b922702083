"""What the two protocols have in common in reading a request."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from jax_engine.core import checks
from jax_engine.core.structure import StructuredOutputsParams

MAX_ABORT_IDS = 65536


def refuse_unknown(message: Message) -> None:
    if unknown := UnknownFieldSet(message):
        raise ValueError(f"field {unknown[0].field_number} of {message.DESCRIPTOR.name} is not supported")


def _messages(field: Any, value: Any) -> Iterable[Message]:
    if (kind := field.message_type) is None:
        return ()
    if kind.GetOptions().map_entry:
        return value.values() if kind.fields_by_name["value"].message_type else ()
    return value if field.is_repeated else [value]


def refuse_unsupported(message: Message, refused: Mapping[str, object]) -> None:
    """At any depth. `refused` gives each field that is not served the one value that leaves its feature off."""
    refuse_unknown(message)
    for field, value in message.ListFields():
        if field.name in refused and (field.is_repeated or value != refused[field.name]):
            raise ValueError(f"{field.name} is not supported")
        for inner in _messages(field, value):
            refuse_unsupported(inner, refused)


def optional(message: Message, name: str, default: Any = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def structured_outputs(message: Message, oneof: str) -> StructuredOutputsParams | None:
    kind = message.WhichOneof(oneof)
    value = kind and getattr(message, kind)
    if kind is None or value is False:
        return None
    return StructuredOutputsParams(**{kind.removesuffix("_schema"): value.choices if kind == "choice" else value})


def abort_ids(ids: Sequence[str]) -> list[Any]:
    return checks.items("request_ids", ids, MAX_ABORT_IDS)


@contextmanager
def field_names(names: Mapping[str, str]) -> Iterator[None]:
    """Rewrites a refusal with the protocol's names for `SamplingParams`' fields, up to the value that it quotes."""
    try:
        yield
    except ValueError as error:
        rule, *value = str(error).partition(", not ")
        raise ValueError("".join([re.sub(r"[\w.]+", lambda word: names.get(word[0], word[0]), rule), *value])) from None
