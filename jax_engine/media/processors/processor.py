"""What every family's image processor has. It works on sizes alone, so an image's cost is known from its header."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from jax_engine.core import checks

NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING = range(6)  # Pillow's filters, as the processor files number them
MAX_RESIZED_SIDE = 2**14


class Size(NamedTuple):
    """In pixels, and in Pillow's order."""

    width: int
    height: int


class Grid(NamedTuple):
    """The tokens of one crop."""

    rows: int
    columns: int


class Layout(NamedTuple):
    """How an image of some size becomes crops and text."""

    sizes: tuple[Size, ...]  # It is resized to each of these in turn.
    grids: tuple[Grid, ...]  # one for each crop
    text: str  # It takes the place of the image's placeholder.
    tile: int | None = None  # If it is set, the crops are squares of this side, and then the whole image as one more.

    @property
    def crop_size(self) -> Size:
        return Size(self.tile, self.tile) if self.tile else self.sizes[-1]


class Markers(NamedTuple):
    """The special tokens that stand for an image in a prompt's text."""

    token: str  # The encoder's features replace its embedding.
    placeholder: str  # A prompt has one for each image, which the image's text replaces.
    before: str = ""  # A chat template writes these around the placeholder.
    after: str = ""


class ProcessorFiles(NamedTuple):
    """What a checkpoint says about its images."""

    settings: Mapping[str, Any]  # the processor's and its image processor's, without those that are null
    config: Mapping[str, Any]  # config.json
    named_tokens: Mapping[str, str]  # the tokenizer's

    def integer(self, name: str, default: int, highest: int = MAX_RESIZED_SIDE) -> int:
        """A dot in the name reaches into an object, as in size.longest_edge. If the object is there, so must it be."""
        outer, _, inner = name.partition(".")
        value = self.settings.get(outer, default)
        if inner and outer in self.settings:
            value = value.get(inner) if isinstance(value, Mapping) else None
        return checks.integer(name, value, 1, highest)

    def flag(self, name: str, default: bool) -> bool:
        return checks.flag(name, self.settings.get(name, default))

    def channels(self, name: str, default: tuple[float, ...]) -> list[float]:
        value = self.settings.get(name, default)
        listed = value if isinstance(value, list | tuple) else [value] * 3
        if len(listed) != 3:
            raise ValueError(f"{name} must have a number for each of 3 channels, not {checks.shown(value)}")
        return [checks.number(name, item, -1e6, 1e6, is_item=True) for item in listed]

    def square_grid(self, name: str, default: int) -> Grid:
        side = math.isqrt(tokens := self.integer(name, default))
        if side * side != tokens:
            raise ValueError(f"{name} must be a square number, not {tokens}")
        return Grid(side, side)

    def check_encoder(self, name: str, value: int, key: str) -> None:
        """Refuses a size that is not the one which the encoder was built for."""
        vision = self.config.get("vision_config")
        built = (vision.get(key) if isinstance(vision, Mapping) else None) or self.config.get(key)
        if built not in (None, value):
            raise ValueError(f"{name} is {value}, but the encoder's {key} in config.json is {checks.shown(built)}")


class Processor(ABC):
    """One checkpoint's image processor. The class variables are the family's defaults."""

    options: ClassVar[tuple[str, ...]] = ()  # the keys of mm_processor_kwargs that it takes
    default_resample: ClassVar[int]
    default_mean: ClassVar[tuple[float, ...]] = (0.5, 0.5, 0.5)
    default_deviation: ClassVar[tuple[float, ...]] = (0.5, 0.5, 0.5)
    normalizes: ClassVar[bool] = True

    markers: Markers
    most_tokens: int  # in one crop

    def __init__(self, files: ProcessorFiles) -> None:
        if not files.flag("do_resize", True):
            raise ValueError("do_resize false is not supported")
        self.resample = checks.integer("resample", files.settings.get("resample", self.default_resample), 0, HAMMING)
        factor = files.settings.get("rescale_factor", 1 / 255) if files.flag("do_rescale", True) else 1
        factor = checks.number("rescale_factor", factor, 0, 1e6, above=True)
        means = [0.0] * 3
        deviations = [1.0] * 3
        if files.flag("do_normalize", self.normalizes):
            means = files.channels("image_mean", self.default_mean)
            deviations = files.channels("image_std", self.default_deviation)
        if not all(deviations):
            raise ValueError("image_std must not be zero")
        self.scales = tuple(factor / deviation for deviation in deviations)
        self.offsets = tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True))

    @classmethod
    def overridden(cls, settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """The files' settings with mm_processor_kwargs over them."""
        return {**settings, **options}

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """Raises a ValueError, worded to follow the image's name, if the family takes no image of this shape."""
