"""compressed-tensors, as LLM Compressor writes it: integers, FP8, NVFP4 or MXFP4.

Its integers and zero points are signed. When it packs them it adds the midpoint, which makes them unsigned, as a
`Quantized` wants them. Where they are not packed, we add it here.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.naming import Shape
from jax_engine.weights.quantization.canonical import Grid, canonical, matrix_shape, pack, unpack
from jax_engine.weights.quantization.fp4 import PackedFp4Layout
from jax_engine.weights.quantization.fp8 import FP8, Fp8Layout, read_block, weight_name
from jax_engine.weights.quantization.rounding import MXFP4, NVFP4, Rounding
from jax_engine.weights.quantization.settings import EVERY_MODULE, Rules, read_bits, read_group, read_pattern, refuse
from jax_engine.weights.sources.safetensors import Tensors

IS_PACKED = {"pack-quantized": True, "int-quantized": False, "naive-quantized": False}
FLOAT_FORMATS = {
    "float-quantized": None,
    "naive-quantized": None,
    "nvfp4-pack-quantized": NVFP4,
    "mxfp4-pack-quantized": MXFP4,
}
# Ordering by "weight" only changes how the codes were chosen. "static" and "dynamic" are aliases.
SHUFFLES_GROUPS = {"weight": False, "static": False, "group": True, "dynamic": True}


@dataclass(frozen=True)
class IntegerLayout:
    """How one module of integers is quantised and stored."""

    grid: Grid
    act_order: bool
    packed: bool  # The codes are packed into int32 words. Otherwise each is an int8.
    rounding = None

    def claim(self, tensors: Tensors, module: str, shape: Shape) -> Callable[[], Quantized]:
        outputs, inputs = matrix_shape(module, shape)
        grid = self.grid
        groups = grid.groups(inputs)
        claim_codes = _claim_packed if self.packed else _claim_unpacked
        codes = claim_codes(tensors, module, grid, outputs, inputs)
        scales = tensors.claim(f"{module}.weight_scale", (outputs, groups))
        zeros = _claim_zeros(tensors, f"{module}.weight_zero_point", grid, outputs, groups)
        input_groups = _claim_input_groups(tensors, f"{module}.weight_g_idx", self.act_order and groups > 1, inputs)
        return lambda: canonical(module, grid, inputs, codes(), scales(), zeros(), input_groups())


Layout = IntegerLayout | Fp8Layout | PackedFp4Layout


@dataclass(frozen=True)
class CompressedTensors:
    """The `Scheme` of a compressed-tensors checkpoint."""

    layouts: Rules[Layout]
    name = "compressed-tensors"

    @property
    def rounding(self) -> Rounding | None:
        return self.layouts.rules[0][1].rounding if len(self.layouts.rules) == 1 else None

    def holds(self, tensors: Tensors, module: str) -> bool:
        name = weight_name(tensors, module)
        is_fp8 = name in tensors and tensors.type(name) == FP8
        return is_fp8 or f"{module}.weight_packed" in tensors or f"{module}.weight_scale" in tensors

    def claim(self, tensors: Tensors, module: str, *shape: int) -> Callable[[], Quantized]:
        return self.layouts.find(module).claim(tensors, module, shape)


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
    refuse(fields, "transform_config", "moe_sparsity_config")
    # A sparse model that is stored dense just has many weights of zero.
    ConfigFields(fields.values.get("sparsity_config") or {}, f"{fields.place}.sparsity_config").require(format="dense")
    if fields.values.get("kv_cache_scheme") and not fields.values.get("config_groups"):
        return CompressedTensors(Rules(()))
    groups = ConfigFields(fields.values.get("config_groups"), f"{fields.place}.config_groups")
    targets: dict[str, Layout] = {}
    for name, values in groups.values.items():
        group = ConfigFields(values, f"{groups.place}.{name}")
        names = group.values.get("targets")
        if not isinstance(names, list) or not all(isinstance(target, str) for target in names):
            raise ValueError(f"targets in {group.place} must be a list of strings, not {names!r}")
        targets |= dict.fromkeys(names, _read_layout(group, fields))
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


def _read_layout(group: ConfigFields, config: ConfigFields) -> Layout:
    """It ignores input_activations, since the weights serve unquantised inputs at least as well."""
    refuse(group, "output_activations")
    with_format = group if group.values.get("format") else config
    weights = ConfigFields(group.values.get("weights"), f"{group.place}.weights")
    weights.require(dynamic=False)
    read = weights.choice("type", {"int": _read_integer_layout, "float": _read_float_layout}, "int")
    layout: Layout = read(weights, with_format)
    return layout


def _read_float_layout(weights: ConfigFields, with_format: ConfigFields) -> Fp8Layout | PackedFp4Layout:
    weights.require(symmetric=True)
    if fp4 := with_format.choice("format", FLOAT_FORMATS):
        weights.require(num_bits=4, group_size=fp4.group)
        return PackedFp4Layout(fp4)
    read_bits(weights, "num_bits", (8,))
    implied = "channel" if weights.values.get("group_size") == -1 else "tensor"
    strategy = weights.choice("strategy", {name: name for name in ("tensor", "channel", "block")}, implied)
    return Fp8Layout(read_block(weights, "block_structure") if strategy == "block" else strategy)


def _read_integer_layout(weights: ConfigFields, with_format: ConfigFields) -> IntegerLayout:
    packed = with_format.choice("format", IS_PACKED)
    weights.require(block_structure=None)
    size = weights.values.get("group_size")
    implied = "tensor" if size is None else ("channel" if size == -1 else "group")  # if no strategy is named
    grouped = weights.choice("strategy", {"group": True, "channel": False}, implied)
    bits = read_bits(weights, "num_bits")
    grid = Grid(bits, read_group(weights) if grouped else None, weights.flag("symmetric", True))
    if isinstance(weights.values.get("actorder"), str):
        return IntegerLayout(grid, weights.choice("actorder", SHUFFLES_GROUPS), packed)
    return IntegerLayout(grid, weights.flag("actorder", False), packed)
