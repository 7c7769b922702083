"""A runner's weights on the devices, which can be read back, replaced a module at a time, or freed."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jax_engine.kernels.interface import Backend
from jax_engine.kernels.quantized import Quantized
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear, Parameters
from jax_engine.runner.weight_backup import WeightBackup
from jax_engine.weights.assembly import Part, assemble
from jax_engine.weights.lazy_tensor import LazyTensor
from jax_engine.weights.loading import Checkpoint, load
from jax_engine.weights.modules import expert_count, modules_of, parameters, with_modules, with_values
from jax_engine.weights.naming import Destination
from jax_engine.weights.outline import outlined
from jax_engine.weights.placement.gather import gatherer
from jax_engine.weights.placement.mesh import spread
from jax_engine.weights.placement.place import placed_shapes, placer, shapes_of
from jax_engine.weights.quantization.matching import in_packs
from jax_engine.weights.quantization.quantize import Quantizer, quantize
from jax_engine.weights.quantization.recipe import BITS, recipe_for
from jax_engine.weights.quantization.rounding import FP8_BY_CHANNEL, Rounding, rounded, with_rounded_shapes
from jax_engine.weights.sources.update import PartsByModule, WeightUpdate, missing_parameters


def _zero_parts(path: str, module: Linear | Parameters) -> Iterator[Part]:
    """Zeros for the whole module, as files would give them. Its experts come both stacked and one by one."""

    def zeros(index: int, shape: tuple[int, ...], expert: int | None) -> Part:
        tensor = LazyTensor(shape, np.dtype(np.float32), lambda _: np.zeros(shape, np.float32))
        return Part(path, Destination(path, range(index, index + 1), shape, expert=expert), tensor)

    for index, parameter in enumerate(parameters(module)):
        yield zeros(index, parameter.shape, None)
        for expert in range(expert_count(module)):
            yield zeros(index, parameter.shape[1:], expert)


class WeightStore:
    """Holds a model's packed weights. No canonical copy stays, and a change never holds more than one module twice."""

    def __init__(
        self, unfilled: Decoder, backend: Backend, mesh: Mesh, expert_parallel: bool, quantization: str | None
    ) -> None:
        self.unfilled = unfilled
        self._unfilled_modules = modules_of(unfilled)
        self._mesh = mesh
        self._quantization = quantization
        bits = BITS.get(quantization or "")
        local_mesh = mesh.local_mesh if mesh.is_multi_process else mesh  # Each host quantises for itself.
        self._quantizer = Quantizer(bits, backend, local_mesh) if bits else None
        self._place = placer(backend, mesh, expert_parallel)
        self._gather = gatherer(backend, mesh)
        self._predict_shapes = partial(
            placed_shapes, backend=backend, mesh=mesh, bits=bits, expert_parallel=expert_parallel
        )
        self.kv_scales: Mapping[str, object] = {}  # the checkpoint's, which a save keeps whatever the cache's type
        self._placed: dict[str, Any] = {}
        # The shapes of the placed modules. The step is compiled for them, so they never change.
        self._shapes: dict[str, Any] = {}

    def load(self, checkpoint: Checkpoint, needs_quantizing: bool) -> None:
        quantizer = self._quantizer if needs_quantizing else None
        self._placed = modules_of(load(self.unfilled, checkpoint, self._place, quantizer))
        self._shapes = shapes_of(self._placed)

    def start_from(self, update: WeightUpdate) -> None:
        """Takes the place of `load` when the caller supplies all the weights."""
        shapes = with_rounded_shapes(self.unfilled, FP8_BY_CHANNEL) if self._quantization == "fp8" else self.unfilled
        self._shapes = modules_of(self._predict_shapes(shapes))
        self.update(update.parts)

    @property
    def missing(self) -> list[str]:
        """The paths of the modules that were freed and have not been replaced."""
        return [path for path in self._unfilled_modules if path not in self._placed]

    @cached_property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.unfilled))

    def placed(self) -> Decoder:
        return with_modules(self.unfilled, self._placed)

    def quantized_shapes(self) -> list[Quantized]:
        """Each quantised matrix in canonical layout, with a `ShapeDtypeStruct` for each of its arrays."""
        shapes = (shape for path in self._shapes for shape in self._parameter_shapes(path))
        return [shape for shape in shapes if isinstance(shape, Quantized)]

    def canonical(self, path: str) -> Any:
        """A filled `Linear` or `Parameters`, in new arrays."""
        if path not in self._placed:
            raise ValueError(f"the weights of {path} were freed; give them to update_weights first")
        return self._gather(self._placed[path], self._unfilled_modules[path])

    def state(self, mesh: Mesh | None) -> nnx.State[Any, Any]:
        """A canonical copy of all the weights, on `mesh` or else on the engine's."""
        move = partial(spread, mesh=mesh or self._mesh)
        modules = {
            path: jax.block_until_ready(jax.tree.map(move, self.canonical(path))) for path in self._unfilled_modules
        }
        return outlined(nnx.state(with_modules(self.unfilled, modules)))

    def free(self) -> None:
        self._placed = {}

    def check(self, parts: PartsByModule) -> None:
        for path in parts:
            self._check_module(path, parts[path])

    def update(self, parts: PartsByModule, backup: WeightBackup | None = None) -> None:
        """Puts in the parts of a `WeightUpdate`. Nothing changes unless all the checks pass.

        With a `backup`, nothing changes after a later error either, such as a lack of memory.
        """
        self.check(parts)
        replaced = []
        try:
            # Norms go first, since their gains decide how a matrix is quantised.
            for path in sorted(parts, key=lambda path: not isinstance(self._unfilled_modules[path], Parameters)):
                if backup and path in self._placed:
                    backup.save(path, self._placed[path])
                self._placed[path] = jax.block_until_ready(self._place(self._updated_module(path, parts[path])))
                replaced.append(path)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the arrays for which memory may have run out.
            # A mix of old and new modules must never run, so those that the backup does not restore count as freed.
            for path in replaced if backup else parts:
                self._placed.pop(path, None)
            if backup:
                for path in filter(backup.__contains__, replaced):
                    self._placed[path] = backup.restored(path)
            raise

    def rehearse_update(self) -> None:
        """Compiles what an update from files runs, on one module of each kind and shape. It changes no weight."""
        kinds = {(re.sub(r"\d+", "", path), repr(self._parameter_shapes(path))): path for path in self._placed}
        for path in kinds.values():
            jax.block_until_ready(self.canonical(path))  # An update of a part of a module reads the rest back.
            if self._takes_floats(self._parameter_shapes(path)):
                zeros = list(_zero_parts(path, self._unfilled_modules[path]))
                jax.block_until_ready(self._place(self._updated_module(path, zeros)))

    def _takes_floats(self, shapes: Sequence[Any]) -> bool:
        """Whether the engine can make parameters of these shapes from plain matrices."""
        needs_quantizer = any(isinstance(shape, Quantized) and shape.encoding != "fp8" for shape in shapes)
        return self._quantizer is not None or not needs_quantizer

    def _parameter_shapes(self, path: str) -> Sequence[Any]:
        """How each parameter is kept, in canonical layout: a `ShapeDtypeStruct`, or a `Quantized` of those."""
        if isinstance(shapes := self._shapes[path], Parameters):
            return jax.tree.leaves(parameters(shapes))
        return (*shapes.canonical.weights, *shapes.canonical.biases)

    def _check_module(self, path: str, parts: Sequence[Part]) -> None:
        shapes = self._parameter_shapes(path)
        unfilled = self._unfilled_modules[path]
        if path not in self._placed and (gaps := missing_parameters(path, unfilled, parts)):
            raise ValueError(f"{parts[0].name!r} must come with the rest of its module, which was freed: {gaps[0]!r}")
        for part in parts:
            self._check_part(part, [shapes[index] for index in part.destination.indices])
        quantized = [part.tensor for part in parts if isinstance(part.tensor, Quantized)]
        if not quantized:
            return
        # The step is compiled for a number of packs, which depends on whether the matrices share one input order.
        packs = len(in_packs(quantized))
        changes_packs = len(quantized) == len(unfilled.weights) and packs != len(self._shapes[path].packs)
        if changes_packs or len(quantized) != sum(isinstance(shape, Quantized) for shape in shapes):
            raise ValueError(f"the quantised matrices of {path} must come together, as weights() gives them")

    def _check_part(self, part: Part, shapes: Sequence[Any]) -> None:
        """`shapes` are those of the parameters that the part fills."""
        name = part.name
        tensor = part.tensor
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tensor)):
            raise ValueError(f"the weight {name!r} is being traced; the engine takes weights only outside jit")
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(tensor)):
            raise ValueError(f"the weight {name!r} has been deleted, or donated to a function")
        if isinstance(tensor, Quantized):
            shape = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tensor)
            if shape != shapes[0] or len(shapes) > 1:
                raise ValueError(f"the weight {name!r} is not quantised as this engine keeps it")
            if tensor.order is not None and not np.isin(tensor.order, range(tensor.inputs)).all():
                raise ValueError(f"the weight {name!r} has an order that is out of range")
        elif not self._takes_floats(shapes):
            raise ValueError(
                f"the weight {name!r} is kept in {self._quantization}, which the engine cannot quantise to; "
                "start it from a plain checkpoint, with quantization int8, int4 or fp8"
            )

    def _updated_module(self, path: str, parts: Sequence[Part]) -> Any:
        """The canonical module with these parts in it. Whatever they leave out keeps its present value."""
        unfilled = self._unfilled_modules[path]
        shapes = self._parameter_shapes(path)
        # Files and quantised matrices go by way of the host, as when they load. The others stay on the devices.
        from_files = isinstance(parts[0].tensor, LazyTensor)
        on_host = from_files or any(isinstance(shape, Quantized) for shape in shapes)
        move: Callable[[Any], Any] = jax.device_get if on_host else partial(spread, mesh=self._mesh)
        current = jax.tree.map(move, self.canonical(path)) if missing_parameters(path, unfilled, parts) else None

        def convert(index: int, array: Any) -> Any:
            if from_files and not isinstance(shapes[index], Quantized):
                return np.asarray(array, shapes[index].dtype)
            if from_files:  # The quantisers are compiled for one type, whichever the file has.
                array = np.asarray(array, np.float32)
            if isinstance(shapes[index], Quantized) and shapes[index].encoding == "fp8":
                return rounded(array, Rounding("fp8", shapes[index].group))
            if isinstance(shapes[index], Quantized):
                return self._quantize_function(path, current)(array)
            # Packing copies a matrix. `Parameters` are placed as they are, and must not stay the caller's.
            return jnp.astype(array, shapes[index].dtype, copy=isinstance(unfilled, Parameters))

        moved = (replace(part, tensor=(np.asarray if from_files else move)(part.tensor)) for part in parts)
        return with_values(unfilled, assemble(path, unfilled if current is None else current, moved, convert))

    def _quantize_function(self, path: str, current: Any) -> Callable[[np.ndarray], Quantized]:
        """`current` is the canonical module if some of its values stay, and None if all are replaced."""
        assert self._quantizer
        recipe = recipe_for(path, self._unfilled_modules[path], self._quantizer.bits, self.unfilled.architecture)
        assert recipe
        # A saved checkpoint may have been made by another recipe, and the step is compiled for its shapes.
        kept = self._parameter_shapes(path)[0]
        recipe = recipe._replace(bits=kept.bits, ordered=kept.order is not None)
        if not recipe.ordered or (recipe.norm in self._placed and current is None):
            return self._quantizer.converter(recipe, self._placed.get(recipe.norm or ""))
        # The norm cannot give the input order here. Either matrices stay, whose order a new one must share, or the norm
        # was freed and has not come back yet. Any order gives a correct product, if a less accurate one.
        inputs = kept.inputs
        order = np.arange(inputs, dtype=np.int32) if current is None else current.weights[0].get_value().order[:inputs]
        return partial(quantize, bits=recipe.bits, backend=self._quantizer.backend, order=order, mesh=self._mesh)
