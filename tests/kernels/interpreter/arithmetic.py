"""A NumPy rule for each primitive that touches no memory. The caller casts the result to the output type."""

import numpy as np
from scipy import special


def _is_integer(array):
    return array.dtype.name.startswith(("int", "uint"))


def _unsigned(array):
    return array.view(f"u{array.dtype.itemsize}")


def _divide(left, right):
    return (left - np.fmod(left, right)) // right if _is_integer(left) else left / right


def _shift(function):
    def shift(array, count):
        assert np.all((count >= 0) & (count < 8 * array.dtype.itemsize)), "a GPU's result for this shift is undefined"
        return function(array, count)

    return shift


def _broadcast(array, *, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, array.shape, strict=True))
    return np.broadcast_to(array.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _iota(*, shape, dimension, **_):
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=(dimension,))


def _select(which, *cases):
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


def _bitcast(array, *, new_dtype):
    """NumPy keeps a 4-bit number in a byte."""
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    width = np.dtype(new_dtype).name
    if array.dtype.name.endswith("int4"):
        raw = raw[::2] & 15 | raw[1::2] << 4
    if width.endswith("int4"):
        return np.stack([raw & 15, raw >> 4], axis=-1).astype(new_dtype)
    return raw.view(new_dtype)


def _reduction(function):
    return lambda array, *, axes, **_: function(array, axis=tuple(axes))


def _slice(array, *, start_indices, limit_indices, strides):
    return array[tuple(map(slice, start_indices, limit_indices, strides or [1] * array.ndim))]


def product(left, right, dtype):
    """BLAS rounds a row by its place in the matrix, and tensor cores do not. Summing in float64 hides that."""
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(dtype)


def _multiply(total, left, right):
    return total + product(left, right, total.dtype)


_ELEMENTWISE = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": lambda low, array, high: np.minimum(np.maximum(array, low), high),
    "convert_element_type": lambda array: array,
    "copy": lambda array: array,
    "cos": np.cos,
    "div": _divide,
    "eq": np.equal,
    "erf": special.erf,
    "exp": np.exp,
    "exp2": np.exp2,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "layout_cast": lambda array: array,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda array: 1 / (1 + np.exp(-array)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mma": _multiply,
    "mul": np.multiply,
    "multiple_of": lambda array: array,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "optimization_barrier": lambda *arrays: arrays,
    "or": np.bitwise_or,
    "population_count": lambda array: np.bitwise_count(_unsigned(array)),
    "rem": np.fmod,
    "reshape": lambda array: array,
    "round": np.rint,
    "reshard": lambda array: array,
    "rsqrt": lambda array: 1 / np.sqrt(array),
    "select_n": _select,
    "shift_left": _shift(np.left_shift),
    "shift_right_arithmetic": _shift(np.right_shift),
    "shift_right_logical": _shift(lambda array, count: _unsigned(array) >> _unsigned(count)),
    "sign": np.sign,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "square": np.square,
    "squeeze": lambda array: array,
    "sub": np.subtract,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}

RULES = {name: lambda *arrays, _rule=rule, **_: _rule(*arrays) for name, rule in _ELEMENTWISE.items()} | {
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "integer_pow": lambda array, *, y: array**y,
    "iota": _iota,
    "reduce_and": _reduction(np.all),
    "reduce_max": _reduction(np.max),
    "reduce_min": _reduction(np.min),
    "reduce_or": _reduction(np.any),
    "reduce_sum": _reduction(np.sum),
    "slice": _slice,
    "split": lambda array, *, sizes, axis: np.split(array, np.cumsum(sizes)[:-1], axis),
    "transpose": lambda array, *, permutation: array.transpose(permutation),
}
