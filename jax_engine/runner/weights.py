"""A runner's weights on the devices, which can be read back, replaced a module at a time, or freed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jax_engine.kernels.interface import Backend
from jax_engine.kernels.quantized import Quantized
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Norm
from jax_engine.weights.loading import Checkpoint, holding, load, modules_of, with_modules
from jax_engine.weights.outline import outlined
from jax_engine.weights.placement.gather import gatherer
from jax_engine.weights.placement.mesh import spread
from jax_engine.weights.placement.place import placed_shapes, placer, shapes_of
from jax_engine.weights.quantization.matching import packable_together
from jax_engine.weights.quantization.quantize import BITS, Quantizer, quantize, recipe_for
from jax_engine.weights.sources.update import Given, Part, assembled, lacking, parameters


class WeightStore:
    """Only the packed form stays on the devices, and a change never holds more than one module twice."""

    def __init__(
        self, unfilled: Decoder, backend: Backend, mesh: Mesh, expert_parallel: bool, quantization: str | None
    ) -> None:
        self.unfilled, self._twins = unfilled, modules_of(unfilled)
        self._mesh, self._quantization = mesh, quantization
        bits = BITS.get(quantization or "")
        own_devices = mesh.local_mesh if mesh.is_multi_process else mesh  # Each host quantises for itself.
        self._quantizer = Quantizer(bits, backend, own_devices) if bits else None
        self._place, self._unplace = placer(backend, mesh, expert_parallel), gatherer(backend, mesh)
        self._foretell = partial(placed_shapes, unfilled, backend, mesh, bits, expert_parallel)
        self._placed: dict[str, Any] = {}
        self._shapes: dict[str, Any] = {}  # of the placed modules. The step is compiled for them, so they never change.

    def load(self, checkpoint: Checkpoint, needs_quantizing: bool) -> None:
        quantizer = self._quantizer if needs_quantizing else None
        self._placed = modules_of(load(self.unfilled, checkpoint, self._place, quantizer))
        self._shapes = shapes_of(self._placed)

    def start_from(self, given: Given) -> None:
        self._shapes = modules_of(self._foretell())
        self.update(given)

    @property
    def missing(self) -> list[str]:
        return [path for path in self._twins if path not in self._placed]

    def placed(self) -> Decoder:
        return with_modules(self.unfilled, self._placed)

    def canonical(self, path: str) -> Any:
        """A filled `Linear` or `Norm`, in new arrays."""
        if path not in self._placed:
            raise ValueError(f"the weights of {path} were freed; give them to update_weights first")
        return self._unplace(self._placed[path], self._twins[path])

    def state(self, mesh: Mesh | None) -> nnx.State[Any, Any]:
        """A canonical copy of them all, on the given mesh or else on the engine's."""
        move = partial(jax.tree.map, partial(spread, mesh=mesh or self._mesh))
        modules = {path: jax.block_until_ready(move(self.canonical(path))) for path in self._twins}
        return outlined(nnx.state(with_modules(self.unfilled, modules)))

    def free(self) -> None:
        self._placed = {}

    def update(self, given: Given) -> None:
        """Nothing changes unless all the checks pass."""
        for path, parts in given.items():
            self._check(path, parts)
        try:
            # Norms go first, since their gains decide how a matrix is quantised.
            for path in sorted(given, key=lambda path: not isinstance(self._twins[path], Norm)):
                self._placed[path] = jax.block_until_ready(self._place(self._filled(path, given[path])))
        except BaseException:  # Such as a lack of memory. Half an update must not pass for a model.
            self._placed = {path: module for path, module in self._placed.items() if path not in given}
            raise

    def _forms(self, path: str) -> Sequence[Any]:
        """The shape of each slot as it is kept: an array's, or a `Quantized` of shapes."""
        if isinstance(shapes := self._shapes[path], Norm):
            return jax.tree.leaves(parameters(shapes))
        return (*shapes.canonical.weights, *shapes.canonical.biases)

    def _check(self, path: str, parts: Sequence[Part]) -> None:
        forms, twin = self._forms(path), self._twins[path]
        if path not in self._placed and (gaps := lacking(path, twin, parts)):
            raise ValueError(f"{parts[0].name!r} must come with the rest of its module, which was freed: {gaps[0]!r}")
        for name, place, array in parts:
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(array)):
                raise ValueError(f"the weight {name!r} is being traced; the engine takes weights only outside jit")
            if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(array)):
                raise ValueError(f"the weight {name!r} has been deleted, or donated to a function")
            if isinstance(array, Quantized):
                form = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), array)
                if form != forms[place.slots[0]] or len(place.slots) > 1:
                    raise ValueError(f"the weight {name!r} is not quantised as this engine keeps it")
                if array.order is not None and not np.isin(array.order, range(array.inputs)).all():
                    raise ValueError(f"the weight {name!r} has an order that is out of range")
            elif not self._quantizer and any(isinstance(forms[slot], Quantized) for slot in place.slots):
                raise ValueError(
                    f"the weight {name!r} is kept in {self._quantization}, which the engine cannot quantise to; "
                    "start it from a plain checkpoint, with quantization int8 or int4"
                )
        if quantized := [part for part in parts if isinstance(part.array, Quantized)]:
            packs = 1 if packable_together([part.array for part in quantized]) else len(quantized)
            if len(quantized) != sum(isinstance(form, Quantized) for form in forms) or (
                len(quantized) == len(twin.weights) and packs != len(self._shapes[path].packs)
            ):
                raise ValueError(f"the quantised matrices of {path} must come together, as weights() gives them")

    def _filled(self, path: str, parts: Sequence[Part]) -> Any:
        twin, forms = self._twins[path], self._forms(path)
        # Quantised matrices go by way of the host, as when they load. The others stay on the devices.
        on_host = any(isinstance(form, Quantized) for form in forms)
        move: Callable[[Any], Any] = jax.device_get if on_host else partial(spread, mesh=self._mesh)
        held = []
        if lacking(path, twin, parts):
            held = [move(parameter.get_value()) for parameter in parameters(self.canonical(path))]

        def convert(slot: int, array: Any) -> Any:
            if isinstance(array, Quantized):
                return array
            if isinstance(forms[slot], Quantized):
                return self._converter(path, held)(array)
            # A norm is placed as it is, so it needs the copy that packing makes of the others.
            return jnp.astype(array, forms[slot].dtype, copy=isinstance(twin, Norm))

        return holding(twin, assembled(twin, [part._replace(array=move(part.array)) for part in parts], convert, held))

    def _converter(self, path: str, held: Sequence[Any]) -> Callable[[np.ndarray], Quantized]:
        assert self._quantizer
        recipe = recipe_for(path, self._twins[path], self._quantizer.bits, self.unfilled.architecture.tied_head)
        assert recipe
        if recipe.norm is None or (recipe.norm in self._placed and not held):
            return self._quantizer.converter(recipe.bits, self._placed.get(recipe.norm or ""))
        # Any order is right, if less accurate. Matrices that stay dictate it, and a freed norm may be yet to come.
        inputs = self._forms(path)[0].inputs
        order = held[0].order[:inputs] if held else np.arange(inputs, dtype=np.int32)
        return partial(quantize, bits=recipe.bits, backend=self._quantizer.backend, order=order, mesh=self._mesh)
