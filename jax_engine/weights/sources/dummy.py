"""Random weights for `load_format="dummy"`. A module's path seeds them, and they keep activations near unit size."""

import zlib
from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jax_engine.kernels.quantized import GROUP_MULTIPLE, along_outputs
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.loading import Convert, Reader
from jax_engine.weights.naming import Shape
from jax_engine.weights.quantization.matching import Weight


def _random_weight(name: str, shape: Shape, mean: float, convert: Convert) -> Weight:
    """The rows are windows on one run of random values, each a group further along than the one before.

    So they all differ, yet only a small part of the matrix has to be drawn and then cast or quantised.
    """
    *outer, inputs = shape
    rows = prod(outer)
    windows_per_row = 1 if inputs % GROUP_MULTIPLE else inputs // GROUP_MULTIPLE
    drawn = (1 + -(-(rows - 1) // windows_per_row), inputs)
    uniform = np.random.default_rng(zlib.crc32(name.encode())).random(drawn, np.float32)

    def windows(run: np.ndarray) -> np.ndarray:
        width = run.shape[1]
        if width % windows_per_row:  # These scales span several windows, and any of them is as good as another.
            return run[np.arange(rows) // windows_per_row].reshape(*outer, width)
        stride = width // windows_per_row
        return sliding_window_view(run.ravel(), width)[::stride][:rows].copy().reshape(*outer, width)

    return along_outputs(windows, convert((uniform - 0.5) * (12 / inputs) ** 0.5 + mean))


class DummyCheckpoint:
    """A `Checkpoint` that has random values for any module."""

    def claim(self, path: str, module: Linear | Parameters) -> tuple[Reader, Reader]:
        def reader(kind: str, shapes: Sequence[Shape], mean: float) -> Reader:
            return lambda convert: [
                _random_weight(f"{path}.{kind}.{index}", shape, mean, convert) for index, shape in enumerate(shapes)
            ]

        weights = [weight.shape for weight in module.weights]
        biases = [bias.shape for bias in module.biases]
        mean = module.typical if isinstance(module, Parameters) else 0
        return reader("weights", weights, mean), reader("biases", biases, 0)

    def finish(self) -> None:
        """No tensor can be left over."""
