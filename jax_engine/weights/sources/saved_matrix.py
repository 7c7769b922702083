"""How a saved checkpoint holds a quantised matrix: its entry in the index, its arrays, and the format that it needs."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

from jax_engine.kernels.quantized import BY_COARSE_GROUP, BY_GROUP, GROUP_MULTIPLE, PLANES, SMALLEST_GROUP, Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.naming import Shape

FLOATS = ("bfloat16", "float32")
_BITS = {"integer": (*PLANES, 8), "fp8": (8,), "fp4": (4,), "iq4": (4,)}
_SCALES = (*FLOATS, "float16", "float8_e8m0fnu")
_SCALES_UNDER_COARSE = ("int8", "float8_e4m3fn")
_COARSE_SCALES = ("float16", "float32")


def format_version(matrices: Iterable[Quantized], has_image_encoder: bool = False) -> int:
    """The oldest format that can hold these, so that as many releases as possible can open the checkpoint."""
    if has_image_encoder:
        return 3
    return 1 if all(matrix.is_simple and matrix.scales.dtype.name in FLOATS for matrix in matrices) else 2


def index_entry(matrix: Quantized) -> dict[str, Any]:
    entry: dict[str, Any] = {"bits": matrix.bits, "group": matrix.group, "inputs": matrix.inputs}
    if matrix.encoding != "integer":
        entry["encoding"] = matrix.encoding
    if matrix.coarse_group:
        entry["coarse_group"] = matrix.coarse_group
    return entry


def arrays_of(matrix: Quantized) -> dict[str, Any]:
    arrays = {key: getattr(matrix, key) for key in ("codes", *BY_GROUP, *BY_COARSE_GROUP, "order")}
    return {key: array for key, array in arrays.items() if array is not None}


def expected_matrix(entry: ConfigFields, shape: Shape, stored: Callable[[str], Any]) -> Quantized:
    """The matrix that an entry describes. Each array is the shape that it must have, and the types that it may have.

    `stored` gives the shape and type that the index lists for an array, or None. An error lacks the matrix's name.
    """
    *rows, inputs = shape
    bits = entry.size("bits")
    group = entry.size("group")
    coarse_group = entry.size("coarse_group", 0, lowest=0)
    encoding = entry.choice("encoding", {name: name for name in _BITS}, "integer")
    if bits not in _BITS[encoding] or (group % GROUP_MULTIPLE and group != SMALLEST_GROUP) or not rows:
        raise ValueError(f"cannot have {bits} bits in groups of {group}")
    if coarse_group % GROUP_MULTIPLE or coarse_group % group:
        raise ValueError(f"cannot have groups of {group} in coarse groups of {coarse_group}")
    if sum([encoding != "integer", bool(stored("zeros")), bool(stored("offsets"))]) > 1:
        raise ValueError("can have zero points or offsets only with integer codes, and not both")

    # With an order, each group may be padded, so there can be more columns than the inputs alone would need.
    order_length = prod(stored("order").shape[-1:]) if stored("order") else inputs
    columns = -(-max(order_length, inputs) // GROUP_MULTIPLE) * GROUP_MULTIPLE

    def by_group(size: int, types: tuple[str, ...]) -> tuple[Shape, tuple[str, ...]]:
        return (*rows, -(-columns // size)), types

    def offsets_for(scales: str, size: int) -> tuple[Shape, tuple[str, ...]] | None:
        """Offsets have the type of their scales. If those are missing, that is reported when they are claimed."""
        return by_group(size, (stored(scales).dtype.name,)) if stored("offsets") and stored(scales) else None

    return Quantized(
        codes=((*rows, columns * bits // 8), ("uint8",)),
        scales=by_group(group, _SCALES_UNDER_COARSE if coarse_group else _SCALES),
        zeros=by_group(group, ("uint8",)) if stored("zeros") else None,
        order=((*rows[:-1], columns), ("int32",)) if stored("order") else None,
        bits=bits,
        group=group,
        inputs=inputs,
        encoding=encoding,
        offsets=offsets_for("scales", group),
        coarse_scales=by_group(coarse_group, _COARSE_SCALES) if coarse_group else None,
        coarse_offsets=offsets_for("coarse_scales", coarse_group) if coarse_group else None,
        coarse_group=coarse_group,
    )
