"""Gemma 3, which squeezes an image into a square, and Gemma 4, which keeps its aspect within a budget of tokens."""

import math

from jax_engine.media.processors.processor import (
    BICUBIC,
    BILINEAR,
    Grid,
    Layout,
    Markers,
    Processor,
    ProcessorFiles,
    Size,
)

_GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)


class Gemma3Processor(Processor):
    default_resample = BILINEAR

    def __init__(self, files: ProcessorFiles) -> None:
        super().__init__(files)
        if files.flag("do_pan_and_scan", False):
            raise ValueError("do_pan_and_scan is not supported")
        size = Size(files.integer("size.width", 224), files.integer("size.height", 224))
        grid = files.square_grid("image_seq_length", 256)
        self.most_tokens = grid.rows * grid.columns
        files.check_encoder("size.width", size.width, "image_size")
        files.check_encoder("size.height", size.height, "image_size")
        files.check_encoder("image_seq_length", self.most_tokens, "mm_tokens_per_image")
        token = files.named_tokens.get("image_token", "<image_soft_token>")
        start = files.named_tokens.get("boi_token", "<start_of_image>")
        end = files.named_tokens.get("eoi_token", "<end_of_image>")
        self.markers = Markers(token, placeholder=start)
        self._layout = Layout((size,), (grid,), f"\n\n{start}{token * self.most_tokens}{end}\n\n")

    def layout(self, size: Size) -> Layout:
        return self._layout


class Gemma4Processor(Processor):
    options = ("max_soft_tokens",)
    default_resample = BICUBIC
    default_mean = (0.0, 0.0, 0.0)
    default_deviation = (1.0, 1.0, 1.0)
    normalizes = False

    def __init__(self, files: ProcessorFiles) -> None:
        super().__init__(files)
        patch = files.integer("patch_size", 16)
        pooling = files.integer("pooling_kernel_size", 3)
        files.check_encoder("patch_size", patch, "patch_size")
        files.check_encoder("pooling_kernel_size", pooling, "pooling_kernel_size")
        self._side = patch * pooling  # of a token, in pixels
        self.most_tokens = files.integer("max_soft_tokens", 280)
        if self.most_tokens not in _GEMMA4_BUDGETS:
            raise ValueError(f"max_soft_tokens must be one of {_GEMMA4_BUDGETS}, not {self.most_tokens}")
        token = files.named_tokens.get("image_token", "<|image|>")
        self._start = files.named_tokens.get("boi_token", "<|image>")
        self._end = files.named_tokens.get("eoi_token", "<image|>")
        self.markers = Markers(token, token)

    def layout(self, size: Size) -> Layout:
        side = self._side
        scale = math.sqrt(self.most_tokens * side**2 / (size.width * size.height))
        columns, rows = (math.floor(scale * length / side) for length in size)
        if not rows or not columns:  # It is thinner than a token, so it becomes one line of them.
            line = min(max(size) // min(size), self.most_tokens)
            columns, rows = (line, 1) if columns else (1, line)
        text = f"{self._start}{self.markers.token * (rows * columns)}{self._end}"
        return Layout((Size(columns * side, rows * side),), (Grid(rows, columns),), text)
