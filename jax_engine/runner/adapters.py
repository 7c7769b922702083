"""The adapters' slots on the devices: their shapes, and the programs that copy an adapter into one."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled, Lowered

from jax_engine.kernels.interface import Backend, Fusion, Matrices
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear, Split
from jax_engine.runner.compiling import compile_in_parallel
from jax_engine.weights.adapters.adapter import Factors
from jax_engine.weights.adapters.canonical import LoadedAdapter
from jax_engine.weights.adapters.targets import adaptable
from jax_engine.weights.placement.mesh import AXIS, LinearSlots
from jax_engine.weights.placement.place import bytes_per_device
from jax_engine.weights.placement.shards import to_shards

_DEFAULT_SLOTS = 8
_DEFAULT_BYTES = 2**30  # Unless the number of slots is set, they take at most this on a device, or there is just one.


class _ModuleShape(NamedTuple):
    """What decides the shape of a module's slots. The modules that agree in it share a program."""

    inputs: int
    outputs: tuple[int, ...]
    experts: int  # 1 for a module that has none
    split: Split
    head_sizes: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, module: Linear, expert_parallel: bool) -> "_ModuleShape":
        weights: Any = module.matrices().weights
        split: Split = "experts" if module.experts and expert_parallel else module.split
        outputs = tuple(weight.shape[-2] for weight in weights)
        return cls(weights[0].shape[-1], outputs, module.experts or 1, split, module.head_sizes, weights[0].dtype)

    @property
    def specs(self) -> list[P]:
        """Of A and of each B. Only one of the two is divided, so their product is divided as the module's is."""
        experts, outputs, inputs = (AXIS if self.split == axis else None for axis in ("experts", "outputs", "inputs"))
        return [P(experts, None, inputs)] + [P(experts, outputs, None)] * len(self.outputs)

    def padded(self, factors: Sequence[Factors | None], rank: int, devices: int) -> list[np.ndarray]:
        """The matrices' As joined, and then each B. Zeros fill the rank, and stand for a matrix with no factors."""
        a = np.zeros((self.experts, len(self.outputs), rank, self.inputs), self.dtype)
        bs = [np.zeros((self.experts, outputs, rank), self.dtype) for outputs in self.outputs]
        for index, given in enumerate(factors):
            if given is not None:
                own_rank = given.rank
                a[:, index, :own_rank] = given.a
                bs[index][..., :own_rank] = given.b
        if self.head_sizes and self.experts == 1:
            unstacked: Any = Matrices(tuple(b[0] for b in bs), (), Fusion())
            shards: Any = to_shards(unstacked, self.split, self.head_sizes, devices)
            bs = [b[None] for b in shards.weights]
        return [a.reshape(self.experts, -1, self.inputs), *bs]


class SlotLayout:
    """The slots' shapes and programs, which need no weights and no real device."""

    def __init__(
        self, unfilled: Decoder, backend: Backend, mesh: Mesh, expert_parallel: bool, rank: int, count: int | None
    ) -> None:
        self.rank = rank
        self.mesh = mesh
        self.modules = {path: _ModuleShape.of(module, expert_parallel) for path, module in adaptable(unfilled).items()}
        self._backend = backend
        self._factors = {shape: self._factor_shapes(shape) for shape in set(self.modules.values())}
        self._one_slot = {shape: self._packed_shapes(shape) for shape in self._factors}
        slot_bytes = sum(bytes_per_device(self._one_slot[shape]) for shape in self.modules.values())
        self.count = count or max(min(_DEFAULT_SLOTS, _DEFAULT_BYTES // slot_bytes), 1)
        self.bytes = self.count * slot_bytes  # on each device

    @cached_property
    def shapes(self) -> dict[str, LinearSlots]:
        return {path: self._all_slots(shape) for path, shape in self.modules.items()}

    def writers(self) -> dict[_ModuleShape, Compiled]:
        """Compiles programs that take a module's slots, a slot's index and padded factors, and return the slots."""
        return dict(zip(self._factors, compile_in_parallel(map(self._lower_writer, self._factors)), strict=True))

    def _sharded(self, shape: tuple[int, ...], dtype: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))

    def _factor_shapes(self, shape: _ModuleShape) -> list[jax.ShapeDtypeStruct]:
        blanks = shape.padded((), self.rank, self.mesh.size)
        return [self._sharded(blank.shape, blank.dtype, spec) for blank, spec in zip(blanks, shape.specs, strict=True)]

    def _pack(self, factors: list[Array]) -> LinearSlots:
        a, *bs = (jax.vmap(self._backend.pack)(Matrices((factor,), (), Fusion())) for factor in factors)
        return LinearSlots(a, tuple(bs))

    def _on_each_device(self, function: Any, in_specs: Any) -> Any:
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=P(AXIS), check_vma=False)

    def _packed_shapes(self, shape: _ModuleShape) -> LinearSlots:
        packed = jax.eval_shape(self._on_each_device(self._pack, (shape.specs,)), self._factors[shape])
        return jax.tree.map(lambda leaf: self._sharded(leaf.shape, leaf.dtype, P(AXIS)), packed)

    def _all_slots(self, shape: _ModuleShape) -> LinearSlots:
        def stacked(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return self._sharded((leaf.shape[0] * self.count, *leaf.shape[1:]), leaf.dtype, P(AXIS))

        return jax.tree.map(stacked, self._one_slot[shape])

    def _lower_writer(self, shape: _ModuleShape) -> Lowered:
        def put(index: Array, stack: Array, one: Array) -> Array:
            by_expert = stack.reshape(len(one), self.count, *one.shape[1:])
            return lax.dynamic_update_index_in_dim(by_expert, one, index, axis=1).reshape(stack.shape)

        def write(slots: LinearSlots, index: Array, factors: list[Array]) -> LinearSlots:
            return jax.tree.map(partial(put, index), slots, self._pack(factors))

        mapped = self._on_each_device(write, (P(AXIS), P(), shape.specs))
        arguments = self._all_slots(shape), self._sharded((), jnp.int32, P()), self._factors[shape]
        with jax.enable_x64(False), jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            lowered: Lowered = jax.jit(mapped, donate_argnums=0).lower(*arguments)
        return lowered


class AdapterStore:
    """Holds the slots' arrays. Only the engine's thread may use it."""

    def __init__(self, layout: SlotLayout) -> None:
        self._layout = layout
        self._writers = layout.writers()
        self._slots = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding), layout.shapes)
        self._filled: list[set[str]] = [set() for _ in range(layout.count)]  # each slot's modules that are not zeros
        self._leaves: list[Array] = []

    @property
    def leaves(self) -> list[Array]:
        """The slots as the forward takes them."""
        self._leaves = self._leaves or jax.tree.leaves(self._slots)
        return self._leaves

    def write(self, adapter: LoadedAdapter, number: int) -> Iterator[str]:
        """Copies an adapter into a slot, and yields after each module, so that other slots' steps may run between."""
        layout = self._layout
        if not 1 <= number <= layout.count:
            raise IndexError(f"there is no adapter slot {number}, only 1 to {layout.count}")
        filled = self._filled[number - 1]
        for path in sorted(filled | adapter.factors.keys()):
            shape = layout.modules[path]
            factors = shape.padded(adapter.factors.get(path, ()), layout.rank, layout.mesh.size)
            self._leaves = []
            self._slots[path] = self._writers[shape](self._slots[path], np.int32(number - 1), factors)
            (filled.add if path in adapter.factors else filled.discard)(path)
            yield path
