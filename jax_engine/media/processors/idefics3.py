"""Idefics3 and SmolVLM, which cut an image into square tiles and add the whole of it as a last one."""

from collections.abc import Mapping
from typing import Any

from jax_engine.core.checks import shown
from jax_engine.media.processors.processor import LANCZOS, Layout, Markers, Processor, ProcessorFiles, Size

_LONGEST_SIDE = 4096  # The reference processor shrinks to this, whatever the files say.


def _with_longer_side(size: Size, longer: int) -> Size:
    """Keeps the aspect, and rounds the shorter side down. The order of the operations decides how it rounds."""
    aspect = size.width / size.height
    return Size(longer, int(longer / aspect)) if size.width >= size.height else Size(int(longer * aspect), longer)


def _at_least_one(size: Size) -> Size:
    return Size(max(size.width, 1), max(size.height, 1))


def _rounded_up(length: int, multiple: int) -> int:
    return max(-(-length // multiple), 1) * multiple


class Idefics3Processor(Processor):
    options = ("size", "max_image_size", "do_image_splitting")
    default_resample = LANCZOS

    def __init__(self, files: ProcessorFiles) -> None:
        super().__init__(files)
        self._longest = files.integer("size.longest_edge", 4 * 364)
        self._tile = files.integer("max_image_size.longest_edge", 364)
        self._splits = files.flag("do_image_splitting", True)
        self._grid = files.square_grid("image_seq_len", 169)
        files.check_encoder("max_image_size.longest_edge", self._tile, "image_size")
        token = files.named_tokens.get("image_token", "<image>")
        self._edge = files.named_tokens.get("fake_image_token", "<fake_token_around_image>")
        self._whole = files.named_tokens.get("global_image_token", "<global-img>")
        self.markers = Markers(token, token)
        self.most_tokens = self._grid.rows * self._grid.columns

    @classmethod
    def overridden(cls, settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """vLLM's examples repeat the size of a tile, which the encoder's weights fix."""
        own = settings.get("max_image_size")
        if (asked := options.get("max_image_size", own)) != own:
            raise ValueError(f"max_image_size must be the encoder's own, {shown(own)}, not {shown(asked)}")
        return super().overridden(settings, options)

    def _fitted(self, size: Size) -> Size:
        """The first resize, which makes the shorter side even."""
        width, height = _with_longer_side(size, self._longest)
        fitted = Size(width, height + height % 2) if size.width >= size.height else Size(width + width % 2, height)
        fitted = _at_least_one(fitted)
        return _at_least_one(_with_longer_side(fitted, _LONGEST_SIDE)) if max(fitted) > _LONGEST_SIDE else fitted

    def layout(self, size: Size) -> Layout:
        tile = self._tile
        fitted = self._fitted(size)
        width, height = _with_longer_side(fitted, _rounded_up(max(fitted), tile))
        tiled = Size(_rounded_up(width, tile), _rounded_up(height, tile))
        tokens = self.markers.token * self.most_tokens
        whole = f"{self._edge}{self._whole}{tokens}{self._edge}"
        if not self._splits or tiled == (tile, tile):
            return Layout((fitted, Size(tile, tile)), (self._grid,), whole)
        rows = range(1, tiled.height // tile + 1)
        columns = range(1, tiled.width // tile + 1)
        lines = ["".join(f"{self._edge}<row_{row}_col_{column}>{tokens}" for column in columns) for row in rows]
        grids = (self._grid,) * (len(rows) * len(columns) + 1)
        return Layout((fitted, tiled), grids, "\n".join([*lines, "", whole]), tile)
