"""Random matrices in every storage type, each with its values worked out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.kernels.interface import Fusion, Matrices
from jax_engine.kernels.quantized import Quantized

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


def plain(random, shape, dtype):
    weight = (random.normal(size=shape) / shape[-1] ** 0.5).astype(dtype)
    return weight, lambda expert=...: weight[expert].astype("f")


def exact_inputs(random, rows, depth, order=None):
    """Values that survive rounding to 8 bits a run of 32, and to bfloat16, so that only the sums are inexact."""
    runs = random.integers(-127, 128, (rows, -(-depth // 32), 32)).astype("f")
    runs[..., 0] = 127
    runs *= 2.0 ** random.integers(-8, -4, (*runs.shape[:2], 1))
    values = runs.reshape(rows, -1)[:, :depth]
    return values if order is None else values[:, np.argsort(order)]


def pack(backend, weights, fusion=None, stacked=False, biases=()):
    return jax.jit(jax.vmap(backend.pack) if stacked else backend.pack)(
        Matrices(tuple(weights), tuple(biases), fusion or Fusion())
    )
