"""Images as the engine knows them: crops, which the encoder turns into the embeddings of a prompt's image tokens."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Crop:
    """A part of an image, or the whole, that the encoder takes by itself. It becomes a run of image tokens.

    It has pixels or features, or both. Its features are float32 [tokens, the decoder's width].
    """

    digest: bytes  # a hash of its pixels and their shape, by which cached pages and features know it
    rows: int  # of its grid of tokens
    columns: int
    pixels: np.ndarray | None  # uint8 [height, width, 3], already resized
    features: np.ndarray | None = None  # from an encoder worker

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class Image(NamedTuple):
    """One image of a prompt."""

    crops: tuple[Crop, ...]
    text: str  # It takes the place of the image's placeholder, and spells an image token for each of the crops' tokens.

    @property
    def nbytes(self) -> int:
        """The memory of its pixels, its features and its text."""
        arrays = (array for crop in self.crops for array in (crop.pixels, crop.features) if array is not None)
        return sum(array.nbytes for array in arrays) + len(self.text)


class PlacedCrop(NamedTuple):
    """A crop, and the positions of its tokens in a prompt."""

    start: int
    end: int
    crop: Crop


@dataclass(frozen=True)
class CropFormat:
    """What a model's image processor tells its encoder."""

    token_id: int  # of the image token
    most_tokens: int  # in one crop
    scales: tuple[float, ...]  # The encoder's input is byte * scale + offset, in each of the three channels.
    offsets: tuple[float, ...]


@dataclass(frozen=True)
class ImageLimits:
    """What requests, the scheduler and the step need to know of a model that takes images."""

    token_id: int
    most_tokens: int  # in one crop
    width: int  # of a token's features
    is_bidirectional: bool = False  # A crop's tokens see each other, so no chunk or cache hit may end among them.
    has_grid_positions: bool = False  # RoPE has three axes, and a crop's tokens take their places in its grid.


# Encodes a crop in short slices, and returns its features. Each time that it is advanced, it launches a slice, and
# yields its cost, as the number of prompt tokens that take the decoder as long. At most two slices are in flight.
EncodeCrop = Callable[[Crop], Generator[float, None, np.ndarray]]
