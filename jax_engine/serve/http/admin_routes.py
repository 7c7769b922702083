"""The routes that take the admin key. A route's docstring is its description in the OpenAPI schema."""

import asyncio
import tempfile
from pathlib import Path

from fastapi import APIRouter, Depends, Request, Response
from starlette.datastructures import QueryParams

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.core.settings import read_size
from jax_engine.serve.admin import Admin
from jax_engine.serve.errors import StorageError
from jax_engine.serve.http.reading import is_json, read_body
from jax_engine.serve.http.replies import reply
from jax_engine.serve.http.routes import schema
from jax_engine.serve.http.upload import MAX_HEADER_BYTES, save_upload
from jax_engine.serve.protocols.bodies import Body
from jax_engine.serve.service import Service

_UPLOAD_BYTES_PER_PARAMETER = 16  # It has room for float64, and for a tied head that comes twice.


def _query(name: str, schema: dict[str, object]) -> dict[str, object]:
    return {"name": name, "in": "query", "schema": schema}


_LEVEL = _query("level", {"type": "integer", "enum": [1, 2], "default": 1})
_MODE = _query("mode", {"type": "string", "enum": ["wait", "abort"], "default": "wait"})
_TAGS = _query("tags", {"type": "array", "items": {"type": "string", "enum": ["weights", "kv_cache"]}})


async def _require_admin(request: Request) -> None:
    """The middleware has chosen the keys by the path's text. This holds for any spelling that the router matches."""
    request.app.state.service.admin_keys.tenant(request.headers.get("authorization"), request.headers.get("x-api-key"))


admin_router = APIRouter(dependencies=[Depends(_require_admin)])


class WeightsAtPath(Body):
    """A safetensors file or a Hugging Face folder, under the server's --admin-dir."""

    path: str


class UnloadAdapter(Body):
    """The name that requests give as their model."""

    lora_name: str


class LoadAdapter(UnloadAdapter):
    """A name, and a PEFT folder under the server's --admin-dir. With load_inplace, the name may be in use."""

    lora_path: str
    load_inplace: bool = False


def _admin(request: Request) -> Admin:
    return request.app.state.admin


async def _options(request: Request, *names: str) -> QueryParams:
    """Refuses an option that is misspelt or in the body, which would otherwise get its default."""
    expected = f"{request.url.path} takes only {' and '.join(names)}, in the query string"
    for name in request.query_params.keys() - names:
        raise InvalidRequestError(name[:100], f"{expected}, and not {shown(name)}")
    if (await anext(request.stream())).strip() not in (b"", b"{}"):
        raise InvalidRequestError(None, f"{expected}, and no body")
    return request.query_params


def _version_reply(version: int) -> Response:
    return reply({"weight_version": str(version)})  # It is a string in vLLM.


@admin_router.post("/sleep", openapi_extra={"parameters": [_LEVEL, _MODE]})
async def sleep(request: Request) -> Response:
    """Frees the KV pool and, at level 2, the weights. Requests get a 503 until the server wakes."""
    query = await _options(request, "level", "mode")
    await _admin(request).sleep(read_size(query.get("level", 1)), query.get("mode", "wait"))
    return reply({})


@admin_router.post("/wake_up", openapi_extra={"parameters": [_TAGS]})
async def wake_up(request: Request) -> Response:
    """Makes a new KV pool."""
    await _admin(request).wake_up((await _options(request, "tags")).getlist("tags"))
    return reply({})


@admin_router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    """Whether the KV pool is freed."""
    return reply({"is_sleeping": request.app.state.service.instance.runner.asleep})


@admin_router.post("/v1/load_lora_adapter", **schema.takes(LoadAdapter))
async def load_lora_adapter(request: Request) -> Response:
    """Serves an adapter under a name."""
    body = await read_body(request, LoadAdapter.read)
    await _admin(request).load_adapter(body.lora_name, "lora_path", body.lora_path, body.load_inplace)
    return reply({"lora_name": body.lora_name})


@admin_router.post("/v1/unload_lora_adapter", **schema.takes(UnloadAdapter))
async def unload_lora_adapter(request: Request) -> Response:
    """Stops serving an adapter. Its running requests finish."""
    body = await read_body(request, UnloadAdapter.read)
    _admin(request).unload_adapter(body.lora_name)
    return reply({"lora_name": body.lora_name})


@admin_router.get("/weight_info")
async def weight_info(request: Request) -> Response:
    """How many updates the server has taken."""
    return _version_reply(request.app.state.service.instance.weight_version)


@admin_router.post("/update_weights", **schema.takes(WeightsAtPath, or_bytes=True))
async def update_weights(request: Request) -> Response:
    """Replaces some or all of the weights with the safetensors in the body, or at a path. A failure changes nothing."""
    if is_json(request):
        body = await read_body(request, WeightsAtPath.read)
        return _version_reply(await _admin(request).update_weights_at("path", body.path))
    try:
        return _version_reply(await _update_from_upload(request))
    except OSError as error:
        raise StorageError(error) from error


async def _update_from_upload(request: Request) -> int:
    service: Service = request.app.state.service
    limit = _UPLOAD_BYTES_PER_PARAMETER * service.instance.runner.store.parameter_count + MAX_HEADER_BYTES
    folder = tempfile.TemporaryDirectory(prefix="jax-engine-")
    try:
        return await _admin(request).update_weights(await save_upload(request.stream(), Path(folder.name), limit))
    finally:
        await asyncio.to_thread(folder.cleanup)  # Deleting gigabytes takes a while.
