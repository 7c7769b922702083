"""The OpenAPI schema. Routes read their own bodies, because FastAPI would parse them on the event loop."""

from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from jax_engine.serve.http.middleware import ADMIN_PATHS, KEYLESS_PATHS
from jax_engine.serve.protocols.bodies import Body, Json
from jax_engine.serve.protocols.refusals import MESSAGES_PATH, RESPONSES_PATH

_REFERENCE = "#/components/schemas/{model}"


class ErrorInfo(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class Error(BaseModel):
    error: ErrorInfo


class ResponsesErrorInfo(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ResponsesError(BaseModel):
    error: ResponsesErrorInfo


class MessagesErrorInfo(BaseModel):
    type: str
    message: str


class MessagesError(BaseModel):
    type: Literal["error"]
    error: MessagesErrorInfo


# By the beginning of a route's path. The other routes have `Error`.
_ERRORS: dict[str, type[BaseModel]] = {RESPONSES_PATH: ResponsesError, MESSAGES_PATH: MessagesError}


def _json(*models: type[BaseModel]) -> Json:
    references = [{"$ref": _REFERENCE.format(model=model.__name__)} for model in models]
    return {"application/json": {"schema": references[0] if len(models) == 1 else {"anyOf": references}}}


class OpenApiSchema:
    """Collects the routes' body types, which FastAPI does not see, and adds them to its document."""

    def __init__(self) -> None:
        self._models: dict[type[BaseModel], None] = dict.fromkeys([Error, *_ERRORS.values()])

    def takes(self, *bodies: type[Body], streams: bool = False, or_bytes: bool = False) -> dict[str, Any]:
        """The keyword arguments for the decorator of a route whose body has one of these types, or is a file."""
        self._models |= dict.fromkeys(bodies)
        content: Json = _json(*bodies) | ({"application/octet-stream": {}} if or_bytes else {})
        return {
            "openapi_extra": {"requestBody": {"required": True, "content": content}},
            "responses": {200: {"content": {"text/event-stream": {}}}} if streams else {},
        }

    def document(self, app: FastAPI) -> Json:
        document = get_openapi(title=app.title, version=app.version, routes=app.routes, servers=app.servers)
        _, models = models_json_schema([(model, "validation") for model in self._models], ref_template=_REFERENCE)
        keys = {
            "key": {"type": "http", "scheme": "bearer", "description": "Needed if the server has API keys"},
            "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same key"},
        }
        for path, operations in document["paths"].items():
            error = next((model for start, model in _ERRORS.items() if path.startswith(start)), Error)
            for operation in operations.values():
                operation["responses"]["default"] = {"description": "An error", "content": _json(error)}
                operation["security"] = [] if path in KEYLESS_PATHS else [*({name: []} for name in keys), {}]
                if path in ADMIN_PATHS:
                    operation["security"] = [{"admin-key": []}]
        schemes = keys | {"admin-key": {"type": "http", "scheme": "bearer", "description": "The server's --admin-key"}}
        return document | {"components": {"schemas": models["$defs"], "securitySchemes": schemes}}
