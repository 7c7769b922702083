"""Qwen3.5, which keeps an image near its own size, within a budget of pixels."""

import math
from collections.abc import Mapping
from typing import Any

from jax_engine.media.processors.processor import BICUBIC, Grid, Layout, Markers, Processor, ProcessorFiles, Size

_MAX_ASPECT = 200
_MAX_BUDGET = 2**27
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # The keys of `size` are areas too.


class Qwen35Processor(Processor):
    options = ("size", "min_pixels", "max_pixels")
    default_resample = BICUBIC
    default_mean = (0.48145466, 0.4578275, 0.40821073)
    default_deviation = (0.26862954, 0.26130258, 0.27577711)

    def __init__(self, files: ProcessorFiles) -> None:
        super().__init__(files)
        patch = files.integer("patch_size", 14)
        merge = files.integer("merge_size", 2)
        files.check_encoder("patch_size", patch, "patch_size")
        files.check_encoder("merge_size", merge, "spatial_merge_size")
        self._side = patch * merge  # of a token, in pixels

        def budget(name: str, default: int) -> int:
            return files.integer(name if name in files.settings else f"size.{_EDGES[name]}", default, _MAX_BUDGET)

        self._least = budget("min_pixels", 56 * 56)
        self._most = budget("max_pixels", 28 * 28 * 1280)
        token = files.named_tokens.get("image_token", "<|image_pad|>")
        before = files.named_tokens.get("vision_start_token", "<|vision_start|>")
        after = files.named_tokens.get("vision_end_token", "<|vision_end|>")
        self.markers = Markers(token, token, before, after)
        # A thin image may pass the budget: a shrunken one keeps a whole row, and an enlarged one rounds its sides up.
        most = self._most / self._side**2
        least = self._least / self._side**2
        enlarged = (math.sqrt(least * _MAX_ASPECT) + 1) * (math.sqrt(least / _MAX_ASPECT) + 1)
        self.most_tokens = int(max(most, math.sqrt(most * _MAX_ASPECT), enlarged))

    @classmethod
    def overridden(cls, settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """Either bound may be given alone, in either spelling."""
        size = options.get("size", {})
        return {**settings, **{name: size[edge] for name, edge in _EDGES.items() if edge in size}} | {
            name: options[name] for name in _EDGES if name in options
        }

    def layout(self, size: Size) -> Layout:
        if max(size) / min(size) > _MAX_ASPECT:
            raise ValueError(
                f"has one side over {_MAX_ASPECT} times as long as the other, which this model cannot take"
            )
        side = self._side
        area = size.width * size.height
        columns, rows = (round(length / side) for length in size)
        if rows * columns * side**2 > self._most:
            shrinking = math.sqrt(area / self._most)
            columns, rows = (max(math.floor(length / shrinking / side), 1) for length in size)
        elif rows * columns * side**2 < self._least:
            growth = math.sqrt(self._least / area)
            columns, rows = (math.ceil(length * growth / side) for length in size)
        text = self.markers.token * (rows * columns)
        return Layout((Size(columns * side, rows * side),), (Grid(rows, columns),), text)
