"""The adapters that requests may name, which wait in the host's memory for a slot on the devices."""

import os
import threading
from collections import OrderedDict
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.config import MAX_ADAPTERS, EngineConfig

if TYPE_CHECKING:
    from jax_engine.model.decoder import Decoder
    from jax_engine.weights.adapters.adapter import Adapter
    from jax_engine.weights.adapters.canonical import LoadedAdapter

_DEFAULT_RANK = 16
_REMEMBERED_BYTES = 2**32  # of the adapters that `LoRARequest`s have named by their paths


@dataclass(frozen=True, eq=False)
class LoRARequest:
    """Chooses an adapter for a prompt: a PEFT folder or Hub name, an `adapter` in memory, or one of `lora_modules`.

    The first three arguments are vLLM's. An adapter is known by its content, so neither name nor id need be unique.
    """

    lora_name: str = ""
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""
    _: KW_ONLY
    adapter: "Adapter | None" = None
    base_model_name: str | None = None  # These two are vLLM's, and change nothing.
    load_inplace: bool = False


class _Named(NamedTuple):
    adapter: "LoadedAdapter"
    source: str


class _FileStamp(NamedTuple):
    """What changes when a file is written again."""

    name: str
    size: int
    changed_at: int


def _stamps(source: str) -> tuple[_FileStamp, ...]:
    """A Hub name has no stamps, so it is fetched once."""
    statuses = ((file.name, file.stat()) for file in sorted(Path(source).expanduser().glob("adapter_*")))
    return tuple(_FileStamp(name, status.st_size, status.st_ctime_ns) for name, status in statuses)


class AdapterRegistry:
    """Reads adapters, checks that they fit the slots, and keeps them by name. Any thread may use it."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._unfilled: Decoder | None = None
        self._max_rank = config.max_lora_rank
        self._lock = threading.Lock()
        self._named: dict[str, _Named] = {}
        self._recent: OrderedDict[str, tuple[tuple[_FileStamp, ...], LoadedAdapter]] = OrderedDict()  # by source

    def start(self, unfilled: "Decoder") -> int:
        """Reads `lora_modules` for this model. Returns the rank that the slots must have."""
        self._unfilled = unfilled
        for name, source in (self._config.lora_modules or {}).items():
            try:
                self.load(name, source)
            except InvalidRequestError as error:
                raise ValueError(f"the adapter {checks.shown(name)} in lora_modules: {error}") from None
        self._max_rank = self._max_rank or max([_DEFAULT_RANK, *(named.adapter.rank for named in self._named.values())])
        return self._max_rank

    def names(self) -> list[str]:
        return list(self._named)

    def get(self, name: str) -> "LoadedAdapter | None":
        named = self._named.get(name)
        return named.adapter if named else None

    def source(self, name: str) -> str:
        named = self._named.get(name)
        return named.source if named else ""

    def load(self, name: str, source: str | os.PathLike[str], replace: bool = False) -> None:
        """Reads a PEFT folder, by path or Hub name. Running requests keep the adapter that the name had before."""
        self._check_name(name, replace)
        adapter = self._read(os.fspath(source), "lora_path")
        with self._lock:
            self._check_name(name, replace)
            self._named = self._named | {name: _Named(adapter, os.fspath(source))}  # Readers take no lock.

    def unload(self, name: str) -> None:
        with self._lock:
            if name not in self._named:
                raise InvalidRequestError("lora_name", f"no adapter is named {checks.shown(name)}")
            self._named = {other: named for other, named in self._named.items() if other != name}

    def for_prompts(self, lora_request: object, count: int) -> "list[LoadedAdapter | None]":
        """Each prompt's adapter, from one `LoRARequest` for all of them or a list. Each is read once."""
        requests = checks.one_per_prompt("lora_request", lora_request, count)
        distinct = {id(request): request for request in requests}
        adapters = {key: self._resolve(request) for key, request in distinct.items()}
        return [adapters[id(request)] for request in requests]

    def _resolve(self, request: object) -> "LoadedAdapter | None":
        field = "lora_request"
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise InvalidRequestError(field, f"{field} must be a LoRARequest, not {checks.shown(request)}")
        if request.adapter is not None and request.lora_path:
            raise InvalidRequestError(field, "a LoRARequest takes a lora_path or an adapter, but not both")
        if request.adapter is not None:
            return self._read(request.adapter, field)
        if request.lora_path:
            return self._remembered(os.fspath(request.lora_path), field)
        if adapter := self.get(request.lora_name):
            return adapter
        message = f"lora_modules has no adapter {checks.shown(request.lora_name)}, so give a lora_path or an adapter"
        raise InvalidRequestError(field, message)

    def _remembered(self, source: str, field: str) -> "LoadedAdapter":
        """A folder is read again if its files have changed."""
        key = os.path.abspath(source)
        stamps = _stamps(source)
        known = self._recent.get(key)
        adapter = known[1] if known and known[0] == stamps else self._read(source, field)
        with self._lock:
            self._recent[key] = stamps, adapter
            self._recent.move_to_end(key)
            while len(self._recent) > 1 and sum(kept.nbytes for _, kept in self._recent.values()) > _REMEMBERED_BYTES:
                self._recent.popitem(last=False)
        return adapter

    def _check_name(self, name: str, replace: bool) -> None:
        if name in self._named and not replace:
            message = f"an adapter is already named {checks.shown(name)}; set load_inplace to replace it"
            raise InvalidRequestError("lora_name", message)
        if name not in self._named and len(self._named) >= MAX_ADAPTERS:
            raise InvalidRequestError("lora_name", f"{MAX_ADAPTERS} adapters are loaded, which is the most; unload one")

    def _read(self, source: "str | Adapter", field: str) -> "LoadedAdapter":
        from jax_engine.weights.adapters.canonical import loaded  # These import JAX.
        from jax_engine.weights.adapters.peft import find_peft, read_peft

        unfilled = self._unfilled
        if unfilled is None:
            raise InvalidRequestError(field, "adapters need an engine that was started with enable_lora")
        try:
            if isinstance(source, str):
                source = read_peft(find_peft(source, self._config), unfilled.architecture)
            adapter = loaded(source, unfilled)
        except (ValueError, OSError) as error:
            raise InvalidRequestError(field, str(error)) from None
        if self._max_rank and adapter.rank > self._max_rank:
            message = f"the adapter has rank {adapter.rank}, so it needs max_lora_rank {adapter.rank}"
            raise InvalidRequestError(field, f"{message}, and this engine was started with {self._max_rank}")
        return adapter
