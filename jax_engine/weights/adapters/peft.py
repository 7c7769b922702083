"""Finds, reads and writes the folders in which PEFT keeps LoRA adapters."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np

from jax_engine.core import checks
from jax_engine.core.config import EngineConfig
from jax_engine.model.architecture import Architecture
from jax_engine.model.families import is_tower_weight, weight_names
from jax_engine.weights.adapters.adapter import Adapter, Factors
from jax_engine.weights.adapters.canonical import check_adapter
from jax_engine.weights.adapters.config import LoraConfig
from jax_engine.weights.adapters.targets import Targets, targets_of
from jax_engine.weights.hub import Hub, Snapshot
from jax_engine.weights.naming import Destination
from jax_engine.weights.quantization.fp8 import FP8
from jax_engine.weights.sources.safetensors import FLOATS, Tensors
from jax_engine.weights.writing import write_safetensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"
_MAX_CONFIG_BYTES = 2**25
_PREFIX = "base_model.model."
# PEFT wraps a module once for each of its parameters that is adapted, and a wrapper calls what it wraps base_layer.
_INNER = ".base_layer"
_FACTOR = re.compile(r"(?P<wrapper>.{1,500})\.lora_[AB]\.weight")


def load_adapter(name_or_path: str, config: EngineConfig, architecture: Architecture) -> Adapter:
    """The adapter in JAX arrays, as `new_adapter` gives one."""
    return jax.device_put(read_peft(find_peft(name_or_path, config), architecture))


def find_peft(name_or_path: str, config: EngineConfig) -> Path:
    """The adapter's folder, which is fetched if it is on the Hub."""
    path = Path(os.path.expanduser(name_or_path))
    if name_or_path and path.is_dir():
        return path
    if path.is_file():
        raise ValueError(f"{name_or_path!r} is a file; give the folder that holds {CONFIG} and {WEIGHTS}")
    if not name_or_path or name_or_path.startswith((".", "/", "~")):
        raise ValueError(f"the folder {name_or_path!r} does not exist")
    snapshot = Snapshot.open(Hub(config.download_dir, config.hf_token), name_or_path, "main", (CONFIG, WEIGHTS), ())
    _check_files(snapshot.path, name_or_path, snapshot.file_names())
    snapshot.move_ref()
    return snapshot.path


def _check_files(folder: Path, shown: str, listed: Iterable[str]) -> None:
    if not (folder / CONFIG).is_file():
        raise ValueError(f"{shown} has no {CONFIG}, so it is not a PEFT adapter")
    if not (folder / WEIGHTS).is_file():
        advice = f"; {_PICKLE} is a pickle, which could run code, so save it again with safe_serialization=True"
        raise ValueError(f"{shown} has no {WEIGHTS}{advice if _PICKLE in listed else ''}")
    if (size := (folder / CONFIG).stat().st_size) > _MAX_CONFIG_BYTES:
        raise ValueError(f"{CONFIG} in {shown} has {size} bytes, and the limit is {_MAX_CONFIG_BYTES}")


def read_peft(folder: Path, architecture: Architecture) -> Adapter:
    """The folder's adapter, in float32 NumPy arrays. Every name and shape is checked before a tensor is read."""
    _check_files(folder, str(folder), os.listdir(folder))
    values = checks.json_object(folder / CONFIG)
    try:
        config = LoraConfig(values)
    except ValueError as error:
        raise ValueError(f"in {folder / CONFIG}, {error}") from error
    tensors = Tensors([folder / WEIGHTS])
    targets = targets_of(architecture)
    try:
        stems = _stems_by_target(tensors, config, architecture)
        for name, stem in stems.items():
            _check_shapes(tensors, stem, config.rank(name), targets.destination(name))
        scales = tuple((name, config.scale(name)) for name in sorted(stems))
    except ValueError as error:
        base = values.get("base_model_name_or_path")
        made_for = f", which was made for {str(base)[:200]!r}" if base else ""
        raise ValueError(f"cannot use the adapter in {folder}{made_for}: {error}") from error
    factors = {name: _read_factors(tensors, stem, targets.destination(name)) for name, stem in stems.items()}
    return Adapter(factors, scales, json.dumps(values))


def _stems_by_target(tensors: Tensors, config: LoraConfig, architecture: Architecture) -> dict[str, str]:
    """For each adapted module or parameter, what its two tensors' names have before .lora_A and .lora_B."""
    names = weight_names(architecture)
    targets = targets_of(architecture)
    stems: dict[str, str] = {}
    for tensor in sorted(tensors.unclaimed):
        if names.is_skipped(re.sub(r"\.(lora_[AB]|base_layer)\b", "", tensor.removeprefix(_PREFIX))):
            continue
        if is_tower_weight(architecture, tensor.removeprefix(_PREFIX)):
            if _adds_nothing(tensors, tensor):
                continue
            raise ValueError(
                f"the tensor {tensor[:200]!r} adapts the image encoder, which is not supported; merge the adapter "
                "into its base model, or set language_model_only to use it on text"
            )
        if not (found := _FACTOR.fullmatch(tensor)):
            raise ValueError(
                f"the tensor {tensor[:200]!r} is not supported: an adapter may hold only the lora_A and lora_B of "
                "linear layers, and no embedding, bias or whole weight"
            )
        stem = found["wrapper"]
        name = _target(stem.removeprefix(_PREFIX), config, targets)
        if stems.setdefault(name, stem) != stem:
            raise ValueError(f"the tensors of {stem!r} and {stems[name]!r} are both for {name!r}")
    if not stems:
        raise ValueError("it has no tensor for the part of the model that reads text")
    return stems


def _adds_nothing(tensors: Tensors, tensor: str) -> bool:
    """Training on text leaves B zero in the targets that are an image encoder's. An A passes, and its B decides."""
    if not (found := _FACTOR.fullmatch(tensor)) or (b := _tensor_names(found["wrapper"])[1]) not in tensors:
        return False
    return tensor != b or not tensors.claim(b, tensors.shape(b), (*FLOATS, FP8))().any()


def _target(wrapper: str, config: LoraConfig, targets: Targets) -> str:
    """The module or parameter that one of PEFT's wrappers adapts."""
    module = wrapper.replace(_INNER, "")
    known = _parameters(module, targets)
    adapted = [name for name in known if config.targets_parameter(name)]
    if (depth := wrapper.count(_INNER)) < len(adapted):
        return adapted[depth]
    if not known:
        targets.destination(module)
    if depth or module not in targets.destinations or not config.targets_module(module):
        raise ValueError(f"it has tensors for {wrapper!r}, which {CONFIG} does not list among its targets")
    return module


def _wrapper(name: str, config: LoraConfig, targets: Targets) -> str:
    """The inverse of `_target`."""
    module = name.rpartition(".")[0]
    adapted = [parameter for parameter in _parameters(module, targets) if config.targets_parameter(parameter)]
    is_parameter = name in adapted and (name.endswith(".weight") or len(targets.destination(name).shape) == 3)
    return module + _INNER * adapted.index(name) if is_parameter else name


def _parameters(module: str, targets: Targets) -> list[str]:
    """The module's parameters that may be adapted, from the outermost wrapper's to the innermost's."""
    names = (f"{module}.{name}" for name in ("down_proj", "up_proj", "gate_up_proj", "weight"))
    return [name for name in names if name in targets.destinations]


def _tensor_names(stem: str) -> tuple[str, str]:
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


def _check_shapes(tensors: Tensors, stem: str, rank: int, destination: Destination) -> None:
    *stack, outputs, inputs = destination.shape
    width = rank * (stack[0] if stack else 1)
    for name, shape in zip(_tensor_names(stem), ((width, inputs), (outputs, width)), strict=True):
        if name not in tensors:
            raise ValueError(f"it lacks the tensor {name!r}")
        if tensors.shape(name) != shape:
            raise ValueError(
                f"the tensor {name!r} has shape {tensors.shape(name)}, but this model and a rank of {rank} call for "
                f"{shape}"
            )


def _read_factors(tensors: Tensors, stem: str, destination: Destination) -> Factors:
    stored = (tensors.claim(name, tensors.shape(name), (*FLOATS, FP8))() for name in _tensor_names(stem))
    with np.errstate(over="ignore"):
        a, b = (factor.astype(np.float32) for factor in stored)
    if len(destination.shape) == 2:
        return Factors(a, b)
    # In A the expert varies slowest, and in B fastest.
    experts, outputs, inputs = destination.shape
    return Factors(a.reshape(experts, -1, inputs), b.reshape(outputs, -1, experts).transpose(2, 0, 1))


def write_peft(folder: Path, adapter: Adapter, architecture: Architecture) -> None:
    """Writes the two files, with the factors in float32."""
    check_adapter(adapter, architecture, is_traceable=False)
    values = json.loads(adapter.config)
    config = LoraConfig(values)
    targets = targets_of(architecture)
    scales = dict(adapter.scales)
    tensors: dict[str, np.ndarray] = {}
    for name, factors in adapter.factors.items():
        a, b = (np.asarray(factor, np.float32) for factor in factors)
        if (b.shape[-1], scales[name]) != (config.rank(name), config.scale(name)):
            raise ValueError(f"the rank or the scale of {name!r} is no longer that of the adapter's config")
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise ValueError(f"the adapter's values for {name!r} are not all finite")
        if a.ndim == 3:
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        tensors |= dict(zip(_tensor_names(_PREFIX + _wrapper(name, config, targets)), (a, b), strict=True))
    if values.get("init_lora_weights") is False:  # PEFT would give random values to a target that has no tensors.
        values["init_lora_weights"] = True
    write_safetensors(folder / WEIGHTS, tensors)
    (folder / CONFIG).write_text(f"{json.dumps(values, indent=2)}\n")
