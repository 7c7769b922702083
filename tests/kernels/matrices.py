"""Random matrices in every storage type, each with its values worked out in NumPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.kernels.interface import Fusion, Matrices
from jax_engine.kernels.quantized import Quantized, pack_codes

GATED = Fusion("silu", gated=True)
# By default XLA would drop a rounding to bfloat16 from an interpreted kernel, which a real GPU would make.
EVERY_ROUNDING = {"xla_allow_excess_precision": False}


def quantized(random, shape, bits=4, group=32, zeros=False, order=None, scales=jnp.bfloat16, backend=None):
    """Returns the matrix and a function from an expert's index (or ...) to its float32 values.

    The values are those that `backend` multiplies. The GPU rounds each to bfloat16, and its scale before it.
    """
    rounding = jnp.bfloat16 if backend and backend.name == "gpu" else "f"
    *outer, inputs = shape
    columns = -(-inputs // 32) * 32
    groups = (*outer, -(-columns // group))
    stored = np.frombuffer(random.bytes(np.prod(outer) * columns * bits // 8), np.uint8).reshape(*outer, -1)
    scale = (random.uniform(-1, 1, groups) / 2 ** (bits - 2) / inputs**0.5).astype(scales)
    zero = random.integers(0, 2**bits, groups, np.uint8) if zeros else None

    def values(expert=...):
        codes = stored[expert]
        if bits == 4:
            codes = np.stack([codes % 16, codes // 16], -1).reshape(len(codes), columns)
        owner = np.arange(columns) // group
        middle = zero[expert][:, owner] if zeros else 2 ** (bits - 1)
        factor = scale[expert].astype(rounding).astype("f")
        by_column = (
            ((codes.astype("f") - middle) * factor[:, owner]).astype(rounding, copy=False).astype("f", copy=False)
        )
        return by_column[:, :inputs] if order is None else by_column[:, np.argsort(order[expert])]

    return Quantized(stored, scale, zero, order, bits, group, inputs), values


class Format(NamedTuple):
    """How a published format maps to a `Quantized`. A group of None is a whole row."""

    encoding: str
    bits: int
    group: int | None
    scales: str
    scale_range: tuple[int, int] | None = None  # of int8 scales
    offsets: bool = False
    coarse: str | None = None
    coarse_group: int | None = 256


FORMATS = {
    "Q4_0": Format("integer", 4, 32, "float16"),
    "Q5_0": Format("integer", 5, 32, "float16"),
    "Q8_0": Format("integer", 8, 32, "float16"),
    "Q4_1": Format("integer", 4, 32, "float16", offsets=True),
    "Q5_1": Format("integer", 5, 32, "float16", offsets=True),
    "Q2_K": Format("integer", 2, 16, "int8", (0, 16), True, "float16"),
    "Q3_K": Format("integer", 3, 16, "int8", (-32, 32), False, "float16"),
    "Q4_K": Format("integer", 4, 32, "int8", (0, 64), True, "float16"),
    "Q5_K": Format("integer", 5, 32, "int8", (0, 64), True, "float16"),
    "Q6_K": Format("integer", 6, 16, "int8", (-128, 128), False, "float16"),
    "IQ4_NL": Format("iq4", 4, 32, "float16"),
    "IQ4_XS": Format("iq4", 4, 32, "int8", (-32, 32), False, "float16"),
    "MXFP4": Format("fp4", 4, 32, "float8_e8m0fnu"),
    "NVFP4": Format("fp4", 4, 16, "float8_e4m3fn", coarse="float32", coarse_group=None),
    "FP8": Format("fp8", 8, None, "float32"),
    "FP8_BLOCK": Format("fp8", 8, 128, "float32"),
}


def _code_values(format):
    """What each code stands for, from the formats' definitions."""
    codes = np.arange(2**format.bits)
    if format.encoding == "integer":
        return codes - (0 if format.offsets else len(codes) // 2)
    if format.encoding == "iq4":
        return np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
    if format.encoding == "fp4":
        return 2 * codes.astype(np.uint8).view(jnp.float4_e2m1fn).astype("f")
    return codes.astype(np.uint8).view(jnp.float8_e4m3fn).astype("f")


def encoded(random, shape, name):
    """A matrix in one of FORMATS, and a function from an expert's index (or ...) to its exact float32 values.

    Any width will do. The last group or coarse group may be short, and padding is zero where the format has a zero.
    """
    format = FORMATS[name]
    *outer, inputs = shape
    columns = -(-inputs // 32) * 32
    table = _code_values(format).astype("f")
    codes = random.choice(np.flatnonzero(np.isfinite(table)).astype(np.uint8), (*outer, columns))
    codes[..., inputs:] = np.nanargmin(np.abs(table))
    group = format.group or columns
    coarse_group = (format.coarse_group or columns) if format.coarse else 0
    size = 2 / np.nanmax(np.abs(table)) / inputs**0.5  # a scale that keeps products near unit size

    def draw(group, dtype, largest):
        groups = (*outer, -(-columns // group))
        if dtype == "int8":
            return random.integers(*format.scale_range, groups).astype(np.int8)
        signs = random.choice([-1, 1], groups) if dtype == "float16" else 1
        return (random.uniform(0.1, 1, groups) * signs * largest).astype(jnp.dtype(dtype))

    def scales_up_to(largest):
        """The fine array, the coarse one, and their product for each column."""
        fine_limit = format.scale_range[1] if format.scale_range else 448
        fine = draw(group, format.scales, fine_limit if format.coarse else largest)
        by_column = fine.astype("f")[..., np.arange(columns) // group]
        if not format.coarse:
            return fine, None, by_column
        coarse = draw(coarse_group, format.coarse, largest / fine_limit)
        return fine, coarse, by_column * coarse.astype("f")[..., np.arange(columns) // coarse_group]

    scales, coarse_scales, factors = scales_up_to(size)
    offsets, coarse_offsets, addends = scales_up_to(inputs**-0.5) if format.offsets else (None, None, 0)
    values = (table[codes] * factors + addends)[..., :inputs]
    sizes = (format.bits, group, inputs, format.encoding)
    more = (offsets, coarse_scales, coarse_offsets, coarse_group)
    matrix = Quantized(pack_codes(codes, format.bits), scales, None, None, *sizes, *more)
    return matrix, lambda expert=...: values[expert]


def plain(random, shape, dtype):
    weight = (random.normal(size=shape) / shape[-1] ** 0.5).astype(dtype)
    return weight, lambda expert=...: weight[expert].astype("f")


def exact_inputs(random, rows, depth, order=None):
    """Values that survive rounding to 8 bits a run of 32, and to bfloat16, so that only the sums are inexact."""
    # Each 8 inputs that the native kernels may scale apart hold the peak. It has zeros for its neighbours and stands
    # well above the rest, so that codes of a whole byte need no headroom. Flipping bits of the places keeps all that.
    halves = random.integers(-17, 18, (rows, 2 * -(-depth // 32), 16)).astype("f")
    halves[..., [0, 1, 2, 4, 6, 7]] = 127, 0, 0, 0, 127, 0
    flips = random.integers(0, 16, (*halves.shape[:2], 1))
    flips[:, depth // 16 :] = 0
    if depth % 16 < 7:  # The second peak is cut off.
        halves[:, depth // 16 :, 1:] = 0
    runs = np.take_along_axis(halves, np.arange(16) ^ flips, -1).reshape(rows, -1, 32)
    runs *= 2.0 ** random.integers(-8, -4, (*runs.shape[:2], 1))
    values = runs.reshape(rows, -1)[:, :depth]
    return values if order is None else values[:, np.argsort(order)]


def pack(backend, weights, fusion=None, stacked=False, biases=()):
    return jax.jit(jax.vmap(backend.pack) if stacked else backend.pack)(
        Matrices(tuple(weights), tuple(biases), fusion or Fusion())
    )
