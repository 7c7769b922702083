"""Reads a union of bodies that differ in their `type`."""

from dataclasses import dataclass
from typing import Any, get_args

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from jax_engine.core.checks import InvalidRequestError, shown


@dataclass(frozen=True)
class ByType:
    """Annotates a union, so that only the member with the value's `type` reads it, and other types are refused by name.

    A member whose `type` is any string reads the types that no other member has.
    """

    default: str | None = None  # the type of a value that gives none

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members = get_args(union) or (union,)
        types = {member: get_args(member.model_fields["type"].annotation) for member in members}
        named = {name: member for member in members for name in types[member]}
        fallback = next((member for member in members if not types[member]), None)

        def read(fields: Any, _: object) -> Any:
            name = (fields.get("type") or self.default) if isinstance(fields, dict) else None
            if not isinstance(name, str):
                return members[0].model_validate(fields)  # Its error says what is missing or wrong.
            if (member := named.get(name, fallback)) is None:
                message = f"type {shown(name)} is not supported by this server; use one of: {', '.join(named)}"
                raise InvalidRequestError("type", message)
            return member.model_validate(fields)

        return core_schema.no_info_wrap_validator_function(read, handler(union))
