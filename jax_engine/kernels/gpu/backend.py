"""The GPU back end."""

from dataclasses import dataclass, field

from jax import Array

from jax_engine.kernels.gpu import attention, linear, sample
from jax_engine.kernels.gpu.write import write
from jax_engine.kernels.interface import Batch, Dispatch, LogitEdits, Packed, Samples, SamplingOptions
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.kernels.xla.layers import rotate


@dataclass(frozen=True)
class GpuBackend(XlaBackend):
    """If `interpret` is set, the kernels run as plain JAX on any device, which is slow and only good for tests."""

    name = "gpu"

    interpret: bool = False
    attention_tiles: attention.Tiles = field(default_factory=attention.Tiles)
    linear_tiles: linear.Tiles = field(default_factory=linear.Tiles)
    sample_tiles: sample.Tiles = field(default_factory=sample.Tiles)

    def describe(self) -> str:
        return "gpu (Pallas, interpreted)" if self.interpret else "gpu (Pallas, Triton)"

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        return linear.multiply(inputs, packed, live, self.linear_tiles, self.interpret)

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        return linear.multiply_grouped(inputs, experts, dispatch, self.linear_tiles, self.interpret)

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        rotation: Array,
        pool: Array,
        batch: Batch,
        scale: float,
        window: int,
    ) -> tuple[Array, Array]:
        pool = write(rotate(keys, rotation), values, pool, batch, self.interpret)
        queries = rotate(queries, rotation) * scale
        return attention.attend(queries, pool, batch, window, self.attention_tiles, self.interpret), pool

    def sample(
        self,
        logits: Array,
        options: SamplingOptions,
        edits: LogitEdits,
        live: Array,
        top_count: int,
        processed_logprobs: bool,
    ) -> Samples:
        tiles = self.sample_tiles
        return sample.sample(logits, options, edits, live, top_count, processed_logprobs, tiles, self.interpret)
