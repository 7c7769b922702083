"""Workloads of the dense and the grouped matrix products."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from benchmarks.gpu_trial.random_arrays import activations, matrix, noise
from benchmarks.gpu_trial.trial import Trial
from benchmarks.gpu_trial.workloads.workload import Arrays, Workload
from jax_engine.kernels import quantized
from jax_engine.kernels.interface import Backend, Dispatch, Fusion, Matrices, Normalization
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized


class Encoding(NamedTuple):
    """How weights are stored."""

    name: str
    bits: int
    group: int = GROUP_MULTIPLE
    has_zeros: bool = False
    has_order: bool = False
    kind: quantized.Encoding = "integer"
    scales: DTypeLike = jnp.bfloat16
    has_offsets: bool = False
    coarse_scales: DTypeLike | None = None  # in float32, one for a row; and otherwise one for 256 columns

    def row(self, inputs: int) -> Any:
        """One output's weights, of which only the shapes and types matter."""
        if self.bits == 16:
            return np.empty((1, inputs), jnp.bfloat16)

        def by_group(dtype: DTypeLike, group: int = self.group) -> np.ndarray:
            return np.empty((1, -(-inputs // group)), dtype)

        codes = np.empty((1, inputs * self.bits // 8), np.uint8)
        zeros = by_group(np.uint8) if self.has_zeros else None
        order = np.random.default_rng(0).permutation(inputs).astype(np.int32) if self.has_order else None
        row = Quantized(codes, by_group(self.scales), zeros, order, self.bits, self.group, inputs, self.kind)
        if self.coarse_scales is not None:
            group = inputs if self.coarse_scales == jnp.float32 else 256
            row = replace(row, coarse_scales=by_group(self.coarse_scales, group), coarse_group=group)
        return replace(row, offsets=row.scales, coarse_offsets=row.coarse_scales) if self.has_offsets else row

    def bytes(self, inputs: int, outputs: float) -> float:
        arrays = jax.tree.leaves(self._replace(has_order=False).row(inputs))
        return float(outputs * sum(array.nbytes for array in arrays))

    def matrices(self, inputs: int, outputs: tuple[int, ...], *experts: int) -> Matrices:
        """Two widths in `outputs` make a gated pair, as in an MLP's gate and up projections."""
        like = self.row(inputs)
        shapes = [(*experts, width) for width in outputs]
        weights = tuple(matrix(f"weights {place}", shape, like, inputs**-0.5) for place, shape in enumerate(shapes))
        return Matrices(weights, (), Fusion("silu", gated=True) if len(outputs) == 2 else Fusion())


BF16 = Encoding("bf16", 16)
INT8 = Encoding("int8", 8)
INT4 = Encoding("int4", 4)
# The engine's own quantisation reorders the inputs of the matrices that follow a norm.
ORDERED_INT8 = Encoding("ordered int8", 8, has_order=True)
ORDERED_INT4 = Encoding("ordered int4", 4, has_order=True)
AWQ = Encoding("AWQ", 4, group=128, has_zeros=True)
FP8 = Encoding("FP8", 8, group=128, kind="fp8", scales=jnp.float32)
MXFP4 = Encoding("MXFP4", 4, kind="fp4", scales=jnp.float8_e8m0fnu)
NVFP4 = Encoding("NVFP4", 4, group=16, kind="fp4", scales=jnp.float8_e4m3fn, coarse_scales=jnp.float32)
Q8_0 = Encoding("Q8_0", 8, scales=jnp.float16)
Q4_K = Encoding("Q4_K", 4, scales=jnp.int8, has_offsets=True, coarse_scales=jnp.float16)
Q5_K = Q4_K._replace(name="Q5_K", bits=5)
Q6_K = Encoding("Q6_K", 6, group=16, scales=jnp.int8, coarse_scales=jnp.float16)
IQ4_XS = Encoding("IQ4_XS", 4, kind="iq4", scales=jnp.int8, coarse_scales=jnp.float16)


@dataclass(frozen=True)
class Dense(Workload):
    """A dense layer."""

    operation = "linear"

    encoding: Encoding
    inputs: int
    outputs: tuple[int, ...]
    dtype: DTypeLike = jnp.bfloat16  # of the activations

    @property
    def name(self) -> str:
        return f"linear, {self.encoding.name} {self.inputs} x {sum(self.outputs)}, {self.tokens} tokens"

    @property
    def bytes(self) -> float:
        written = self.outputs[0] if len(self.outputs) == 2 else sum(self.outputs)
        moved = self.tokens * (self.inputs + written) * jnp.dtype(self.dtype).itemsize
        return self.encoding.bytes(self.inputs, sum(self.outputs)) + moved

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.inputs * sum(self.outputs)

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        inputs = activations("inputs", self.tokens, self.rows, self.inputs, dtype=self.dtype)
        packed = jax.jit(backend.pack)(self.encoding.matrices(self.inputs, self.outputs))
        return Arrays(jnp.int32(self.tokens), (inputs, packed))

    def call(self, backend: Backend, shared: Any, layer: Any, state: None) -> tuple[Any, None]:
        return backend.linear(*layer, shared), None

    def baselines(self) -> dict[str, Workload]:
        return {"cuBLAS in bf16": replace(self, encoding=BF16)} | ({} if self.encoding == BF16 else {"XLA": self})


class NormedDense(Dense):
    """A norm and the dense layer after it. They are timed together, since the norm reorders the layer's inputs."""

    operation = "norm_and_linear"

    @property
    def name(self) -> str:
        return f"norm and {super().name}"

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        live, (inputs, packed), _ = super().arrays(trial, backend)
        update = activations("update", self.tokens, self.rows, self.inputs)
        return Arrays(live, (inputs, update, noise("gains", self.inputs, dtype=jnp.float32), packed))

    def call(self, backend: Backend, shared: Any, layer: Any, state: None) -> tuple[Any, None]:
        *operands, packed = layer
        return backend.norm_and_linear(*operands, None, Normalization(1e-5), packed, shared), None


@dataclass(frozen=True)
class Grouped(Workload):
    """A layer of experts, chosen uniformly. In a down projection, each expert of a token has a separate input."""

    operation = "grouped_linear"

    encoding: Encoding
    experts: int
    top: int
    inputs: int
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"experts, {self.encoding.name} {self.inputs} x {sum(self.outputs)}, {self.tokens} tokens"

    @property
    def bytes(self) -> float:
        outputs = int(np.count_nonzero(self._dispatch().counts)) * sum(self.outputs)
        moved = 2 * self.tokens * (self._sources_of_token * self.inputs + self.top * self.outputs[0])
        return self.encoding.bytes(self.inputs, outputs) + moved

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.top * self.inputs * sum(self.outputs)

    @property
    def _sources_of_token(self) -> int:
        return 1 if len(self.outputs) == 2 else self.top

    def _dispatch(self) -> Dispatch:
        choices = np.random.default_rng(0).random((self.tokens, self.experts)).argsort()[:, : self.top].ravel()
        rows = np.concatenate([np.argsort(choices, kind="stable"), np.arange(len(choices), self.rows * self.top)])
        return Dispatch(rows.astype(np.int32), np.bincount(choices, minlength=self.experts).astype(np.int32))

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        sources = self._sources_of_token
        inputs = activations("inputs", self.tokens * sources, self.rows * sources, self.inputs)
        packed = jax.jit(jax.vmap(backend.pack))(self.encoding.matrices(self.inputs, self.outputs, self.experts))
        return Arrays(None, (inputs, packed, jax.device_put(self._dispatch())))

    def call(self, backend: Backend, shared: None, layer: Any, state: None) -> tuple[Any, None]:
        return backend.grouped_linear(*layer), None

    def compared(self, result: Array) -> dict[str, Array]:
        return {"outputs": result[: self.tokens * self.top]}
