"""compressed-tensors, as LLM Compressor writes it, where only the weights are quantised, and to integers.

Its codes and zero points are signed. When it packs them it adds the midpoint, which makes them unsigned, as a
`Quantized` wants them. Where they are not packed, we add it here.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.quantization.canonical import Grid, canonical, pack, unpack
from jax_engine.weights.quantization.settings import EVERY_MODULE, Rules, read_bits, read_group, read_pattern, refuse
from jax_engine.weights.sources.safetensors import Tensors

IS_PACKED = {"pack-quantized": True, "int-quantized": False, "naive-quantized": False}
# Ordering by "weight" only changes how the codes were chosen. "static" and "dynamic" are aliases.
SHUFFLES_GROUPS = {"weight": False, "static": False, "group": True, "dynamic": True}


@dataclass(frozen=True)
class ModuleSettings:
    """How one module is quantised and stored."""

    grid: Grid
    act_order: bool
    packed: bool  # The codes are packed into int32 words. Otherwise each is an int8.


@dataclass(frozen=True)
class CompressedTensors:
    """The `Scheme` of a compressed-tensors checkpoint."""

    settings: Rules[ModuleSettings]
    name = "compressed-tensors"

    def holds(self, tensors: Tensors, module: str) -> bool:
        return f"{module}.weight_packed" in tensors or f"{module}.weight_scale" in tensors

    def claim(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> Callable[[], Quantized]:
        settings = self.settings.find(module)
        grid = settings.grid
        groups = grid.groups(inputs)
        claim_codes = _claim_packed if settings.packed else _claim_unpacked
        codes = claim_codes(tensors, module, grid, outputs, inputs)
        scales = tensors.claim(f"{module}.weight_scale", (outputs, groups))
        zeros = _claim_zeros(tensors, f"{module}.weight_zero_point", grid, outputs, groups)
        input_groups = _claim_input_groups(tensors, f"{module}.weight_g_idx", settings.act_order and groups > 1, inputs)
        return lambda: canonical(module, grid, inputs, codes(), scales(), zeros(), input_groups())


def _claim_packed(tensors: Tensors, module: str, grid: Grid, outputs: int, inputs: int) -> Callable[[], np.ndarray]:
    codes = tensors.claim(f"{module}.weight_packed", (outputs, grid.words(inputs)), ["I32"])
    shape = tensors.claim(f"{module}.weight_shape", (2,), ["I32", "I64"])

    def read() -> np.ndarray:
        if (stored := shape().tolist()) != [outputs, inputs]:
            raise ValueError(f"{module}.weight_shape holds {stored}, but config.json gives {[outputs, inputs]}")
        return codes()

    return read


def _claim_unpacked(tensors: Tensors, module: str, grid: Grid, outputs: int, inputs: int) -> Callable[[], np.ndarray]:
    codes = tensors.claim(f"{module}.weight", (outputs, inputs), ["I8"])
    return lambda: pack(_unsigned(f"{module}.weight", codes(), grid), grid.bits)


def _claim_zeros(tensors: Tensors, name: str, grid: Grid, outputs: int, groups: int) -> Callable[[], np.ndarray | None]:
    if grid.symmetric and name not in tensors:
        return lambda: None
    # Early writers leave the zero points unpacked, even beside packed codes.
    shapes = {"I8": (outputs, groups), "I32": (grid.words(outputs), groups)}
    types = [stored for stored, shape in shapes.items() if shape == tensors.shape(name)] or ["I32"]
    zeros = tensors.claim(name, shapes[types[0]], types)

    def read() -> np.ndarray:
        stored = zeros()
        return _unsigned(name, stored, grid) if stored.dtype == np.int8 else unpack(stored.T, grid.bits).T[:outputs]

    return read


def _claim_input_groups(tensors: Tensors, name: str, required: bool, inputs: int) -> Callable[[], np.ndarray | None]:
    if not required and name not in tensors:
        return lambda: None
    input_groups = tensors.claim(name, (inputs,), ["I32", "I64"])

    def read() -> np.ndarray | None:
        stored = input_groups()
        return None if (stored == -1).all() else stored  # It starts as -1, and stays so if nothing is reordered.

    return read


def _unsigned(name: str, signed: np.ndarray, grid: Grid) -> np.ndarray:
    codes = signed.view(np.uint8) + np.uint8(grid.midpoint)
    if int(codes.max()) >= 2**grid.bits:
        raise ValueError(f"{name} runs from {signed.min()} to {signed.max()}, which does not fit {grid.bits} bits")
    return codes


def read_compressed_tensors(fields: ConfigFields) -> CompressedTensors:
    refuse(fields, "kv_cache_scheme", "transform_config", "moe_sparsity_config")
    # A sparse model that is stored dense just has many weights of zero.
    ConfigFields(fields.values.get("sparsity_config") or {}, f"{fields.place}.sparsity_config").require(format="dense")
    groups = ConfigFields(fields.values.get("config_groups"), f"{fields.place}.config_groups")
    targets: dict[str, ModuleSettings] = {}
    for name, values in groups.values.items():
        group = ConfigFields(values, f"{groups.place}.{name}")
        names = group.values.get("targets")
        if not isinstance(names, list) or not all(isinstance(target, str) for target in names):
            raise ValueError(f"targets in {group.place} must be a list of strings, not {names!r}")
        targets |= dict.fromkeys(names, _read_module_settings(group, fields))
    if not targets:
        raise ValueError(f"{groups.place} has no targets")
    # Targets name modules as they were in memory, which may not be as they were saved. So if all the targets have the
    # same settings, their names are not relied on.
    if len(distinct := set(targets.values())) == 1:
        return CompressedTensors(Rules(((EVERY_MODULE, distinct.pop()),)))
    # The writer prefers a whole name, then the patterns in alphabetical order, then the class.
    ranked = sorted(targets, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    return CompressedTensors(Rules(tuple((_read_target(target, groups.place), targets[target]) for target in ranked)))


def _read_target(target: str, place: str) -> re.Pattern[str]:
    if target == "Linear":
        return EVERY_MODULE
    return read_pattern(target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$", place)


def _read_module_settings(group: ConfigFields, config: ConfigFields) -> ModuleSettings:
    refuse(group, "input_activations", "output_activations")
    packed = (group if group.values.get("format") else config).choice("format", IS_PACKED)
    weights = ConfigFields(group.values.get("weights"), f"{group.place}.weights")
    weights.require(type="int", dynamic=False, block_structure=None)
    size = weights.values.get("group_size")
    implied = "tensor" if size is None else ("channel" if size == -1 else "group")  # if no strategy is named
    grouped = weights.choice("strategy", {"group": True, "channel": False}, implied)
    bits = read_bits(weights, "num_bits")
    grid = Grid(bits, read_group(weights) if grouped else None, weights.flag("symmetric", True))
    if isinstance(weights.values.get("actorder"), str):
        return ModuleSettings(grid, weights.choice("actorder", SHUFFLES_GROUPS), packed)
    return ModuleSettings(grid, weights.flag("actorder", False), packed)
