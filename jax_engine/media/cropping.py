"""Resizes and cuts a decoded image as its layout says."""

import hashlib

import numpy as np
from PIL.Image import Image as PilImage

from jax_engine.core.images import Crop, Image
from jax_engine.media.processors.processor import Grid, Layout


def _crop(image: PilImage, grid: Grid) -> Crop:
    data = image.tobytes()
    digest = hashlib.sha256(f"{image.height} {image.width} {grid.rows} {grid.columns}\n".encode())
    digest.update(data)
    pixels = np.frombuffer(data, np.uint8).reshape(image.height, image.width, 3)  # read-only, so requests may share it
    return Crop(digest.digest(), grid.rows, grid.columns, pixels)


def cropped(image: PilImage, layout: Layout, resample: int) -> Image:
    for size in layout.sizes:
        if image.size != size:
            image = image.resize(size, resample)
    parts = [image]
    if tile := layout.tile:
        corners = [(left, top) for top in range(0, image.height, tile) for left in range(0, image.width, tile)]
        parts = [image.crop((left, top, left + tile, top + tile)) for left, top in corners]
        parts.append(image.resize((tile, tile), resample))
    return Image(tuple(_crop(part, grid) for part, grid in zip(parts, layout.grids, strict=True)), layout.text)
