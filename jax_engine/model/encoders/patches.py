"""Cuts a crop into patches on the host, and finds their positions.

Patches are in the order of their tokens, so any run of tokens can be embedded and projected by itself.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jax_engine.core.images import Crop
from jax_engine.model.encoders.description import CHANNELS, GridRope, ImageEncoding, Positions

Places = Int[np.ndarray, " patches"]
Taps = tuple[Int[np.ndarray, "patches taps"], Float[np.ndarray, "patches taps"]]


class PatchBlock(NamedTuple):
    """The patches of some consecutive tokens, as NumPy arrays on the host or as JAX's in a program."""

    pixels: Any  # uint8 [patches, size, size, channels]
    # Each patch's position embedding is a weighted sum of rows of the table. Both are [patches, taps].
    table_rows: Any
    table_weights: Any
    rotation: Any  # RoPE's cosines and sines, [patches, 2, head_size / 2], or None


def check_crop(encoding: ImageEncoding, crop: Crop) -> None:
    shape = (crop.rows * encoding.token_pixels, crop.columns * encoding.token_pixels, CHANNELS)
    if crop.pixels is None or crop.pixels.shape != shape or crop.pixels.dtype != np.uint8:
        given = None if crop.pixels is None else crop.pixels.shape
        raise ValueError(
            f"the encoder needs bytes of shape {shape} for {crop.rows} by {crop.columns} tokens, but the image "
            f"processor gave {given}; its settings do not suit vision_config in config.json"
        )
    longest = max(crop.rows, crop.columns) * encoding.merge
    if encoding.positions.kind == "axes" and longest > encoding.positions.side:
        raise ValueError(f"the image has {longest} patches on a side, and the encoder takes {encoding.positions.side}")


def _stretched(positions: Positions, places: Places, length: int) -> Taps:
    """Where these places on an axis of this length fall on one side of a square table."""
    side = positions.side
    if positions.kind == "nearest":
        return (places * side // length)[:, None], np.ones((len(places), 1))
    exact = places * (side - 1) / max(length - 1, 1)  # The corners of the crop and of the table meet.
    below = exact.astype(int)
    return np.stack([below, np.minimum(below + 1, side - 1)], 1), np.stack([1 - (exact - below), exact - below], 1)


def _taps(positions: Positions, rows: Places, columns: Places, height: int, width: int) -> Taps:
    if positions.kind == "axes":
        taps = [2 * columns, 2 * rows + 1] if positions.interleaved else [columns, positions.side + rows]
        return np.stack(taps, 1), np.ones((len(rows), 2))
    row_taps, row_weights = _stretched(positions, rows, height)
    column_taps, column_weights = _stretched(positions, columns, width)
    corners = row_taps[:, :, None] * positions.side + column_taps[:, None]
    weights = row_weights[:, :, None] * column_weights[:, None]
    return corners.reshape(len(rows), -1), weights.reshape(len(rows), -1)


def _rotation(rope: GridRope, head_size: int, rows: Places, columns: Places) -> Float[np.ndarray, "patches 2 half"]:
    half = head_size // 2
    frequencies = (rope.theta ** -(np.arange(0, half, 2) / half)).astype(np.float32)
    axes = np.stack([columns, rows] if rope.by_axis else [rows, columns], 1).astype(np.float32)
    angles = (axes[..., None] * frequencies).reshape(len(rows), half)
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def patch_block(encoding: ImageEncoding, crop: Crop, first: int, count: int) -> PatchBlock:
    """The patches of `count` tokens of a checked crop. Its last token fills the places that are past its end."""
    assert crop.pixels is not None
    merge = encoding.merge
    size = encoding.patches.size
    token_rows, token_columns = np.divmod(np.arange(first, first + count).clip(max=crop.tokens - 1), crop.columns)
    inner_rows, inner_columns = np.divmod(np.arange(merge**2), merge)
    rows = (token_rows[:, None] * merge + inner_rows).ravel()
    columns = (token_columns[:, None] * merge + inner_columns).ravel()
    height = crop.rows * merge
    width = crop.columns * merge
    table_rows, table_weights = _taps(encoding.positions, rows, columns, height, width)
    return PatchBlock(
        pixels=crop.pixels.reshape(height, size, width, size, CHANNELS)[rows, :, columns],
        table_rows=table_rows.astype(np.int32),
        table_weights=table_weights.astype(np.float32),
        rotation=_rotation(encoding.rope, encoding.head_size, rows, columns) if encoding.rope else None,
    )
