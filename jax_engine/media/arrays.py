"""Reads an array of any library as an image's pixels."""

from typing import Any

import numpy as np

from jax_engine.core.checks import InvalidRequestError

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA


def channels_last(source: Any, field: str) -> np.ndarray:
    """Returns [height, width] or [height, width, 3 or 4]. If either end could be the channels, the last one is."""
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:  # A tensor may be on a GPU, or need gradients.
        raise InvalidRequestError(field, f"{field} cannot be read as a NumPy array: {error}") from None
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] in _CHANNELS:
        return array[..., 0] if array.shape[2] == 1 else array
    if array.ndim != 2:
        shapes = "[height, width], [height, width, channels] or [channels, height, width], with 1, 3 or 4 channels"
        raise InvalidRequestError(field, f"{field} must have the shape {shapes}, not {list(array.shape)}")
    return array


def as_bytes(array: np.ndarray, field: str) -> np.ndarray:
    """Scales to uint8. Booleans and uint16 span their types, floats span 0 to 1 if they stay in it, and others 255."""
    if array.dtype == np.uint8:
        return array
    if array.dtype == bool:
        return array.astype(np.uint8) * 255
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if not np.can_cast(array.dtype, np.float64):
        raise InvalidRequestError(field, f"{field} must hold real numbers, not {array.dtype}")
    values = array.astype(np.float32)
    lowest = values.min()
    highest = values.max()
    if not 0 <= lowest <= highest <= 255:
        rule = "must hold values from 0 to 255, or floats from 0 to 1, and not normalised ones"
        raise InvalidRequestError(field, f"{field} {rule}; it has {lowest:g} to {highest:g}")
    if array.dtype.kind not in "iu" and highest <= 1:
        values *= 255
    return np.rint(values).astype(np.uint8)
