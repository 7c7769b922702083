"""Reads the fields of a request in the ways that both gRPC protocols need."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.core.request.structure import StructuredOutputsParams
from jax_engine.serve.images import ImagePart

MAX_ABORT_IDS = 65536
_IMAGE = 1  # in both protocols' Modality


def refuse_unknown(message: Message) -> None:
    if unknown := UnknownFieldSet(message):
        field = f"field {unknown[0].field_number} of {message.DESCRIPTOR.name}"
        raise InvalidRequestError(field, f"{field} is not supported")


def _messages(field: Any, value: Any) -> Iterable[Message]:
    """The messages that a field's value holds."""
    if (kind := field.message_type) is None:
        return ()
    if kind.GetOptions().map_entry:
        return value.values() if kind.fields_by_name["value"].message_type else ()
    return value if field.is_repeated else [value]


def refuse_unsupported(message: Message, unsupported: Mapping[str, object]) -> None:
    """Refuses unknown and unsupported fields at any depth. `unsupported` maps each to the value that turns it off."""
    pause()
    refuse_unknown(message)
    for field, value in message.ListFields():
        if field.name in unsupported and (field.is_repeated or value != unsupported[field.name]):
            raise InvalidRequestError(field.name, f"{field.name} is not supported")
        for inner in _messages(field, value):
            refuse_unsupported(inner, unsupported)


def optional(message: Message, name: str, default: Any = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def structured_outputs(message: Message, oneof: str) -> StructuredOutputsParams | None:
    kind = message.WhichOneof(oneof)
    value = kind and getattr(message, kind)
    if kind is None or value is False:
        return None
    return StructuredOutputsParams(**{kind.removesuffix("_schema"): value.choices if kind == "choice" else value})


def image_part(item: Any, source: object, field: str, uuid: str | None = None) -> ImagePart:
    """Reads an item of either protocol's media, whose `source` is a URL or a file's bytes."""
    pause()
    if item.modality != _IMAGE:
        known = item.DESCRIPTOR.fields_by_name["modality"].enum_type.values_by_number.get(item.modality)
        name = known.name if known else item.modality
        raise InvalidRequestError(f"{field}.modality", f"{field}.modality {name} is not supported; only images are")
    return ImagePart({"type": "image_url", "image_url": source, "uuid": uuid}, field)


def abort_ids(ids: Sequence[str]) -> list[Any]:
    return checks.items("request_ids", ids, MAX_ABORT_IDS)


@contextmanager
def renaming_error_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Renames the field of an `InvalidRequestError` raised inside to the protocol's name for it."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field and error.field in names:
            raise error.renamed(names[error.field]) from None
        raise
