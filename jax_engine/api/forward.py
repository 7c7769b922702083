"""The model as a pure function of its weights, for gradients and for looking inside."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Float

from jax_engine.core import checks
from jax_engine.model.architecture import Architecture
from jax_engine.model.decoder import Decoder, LayerState
from jax_engine.model.dense import Adapted, DenseOperations
from jax_engine.model.operations import Hidden
from jax_engine.weights.adapters.adapter import Adapter
from jax_engine.weights.adapters.canonical import canonical_factors, check_adapter
from jax_engine.weights.assembly import assemble
from jax_engine.weights.modules import modules_of, with_modules, with_values
from jax_engine.weights.sources.update import WeightUpdate, check_complete, read_update

Edit = Callable[[int, Hidden], Hidden]
T = TypeVar("T")


class Activations(NamedTuple):
    """What `llm.forward` returns."""

    logits: Float[Array, "*batch length vocabulary"]  # A model that pools has no head, so it gives the head's input.
    hidden: dict[int, Hidden]  # the residual stream after each captured layer

    def __repr__(self) -> str:
        """Shows only shapes, since a notebook would print pages of numbers."""
        return f"<Activations: logits {np.shape(self.logits)}, hidden after layers {list(self.hidden)}>"


@dataclass(frozen=True)
class Forward:
    """`llm.forward`. It holds no array and no engine, so a function that closes over it keeps neither alive."""

    _architecture: Architecture

    def __repr__(self) -> str:
        return f"<forward(weights, tokens, mask=, adapter=, capture=, edit=) of {self.num_layers} layers>"

    @property
    def num_layers(self) -> int:
        return len(self._architecture.layers)

    def __call__(
        self,
        weights: Any,
        tokens: Any,
        mask: Any = None,
        *,
        adapter: Adapter | None = None,
        capture: Iterable[int] | bool = (),
        edit: Edit | None = None,
    ) -> Activations:
        """The logits at every position of `tokens`, [..., length], and the hidden states after the `capture` layers.

        `mask` is false at padding, which may be anywhere. `capture=True` takes every layer. `edit(layer, hidden)` is
        called after each layer and returns the hidden states to go on with, which are also those that are captured.
        """
        if adapter is not None:
            check_adapter(adapter, self._architecture)
        layers = self.num_layers
        if isinstance(capture, bool):
            capture = range(layers if capture else 0)
        listed = checks.items("capture", capture, 2 * layers)
        wanted = [checks.integer("each layer in capture", layer, -layers, layers - 1) for layer in listed]
        tokens, mask = self._inputs(tokens, mask)
        activations = partial(_activations, wanted=wanted, edit=edit)
        return self._apply(activations, weights, adapter, (tokens, mask), tokens.ndim)

    def unembed(self, weights: Any, hidden: Any) -> Float[Array, "*tokens vocabulary"]:
        """The logits that the final norm and the head make of any hidden states, [..., width]."""
        hidden = jnp.asarray(hidden, jnp.float32)
        width = self._architecture.width
        if hidden.shape[-1:] != (width,):
            raise ValueError(f"hidden has shape {hidden.shape}, but must be [..., {width}]")
        return self._apply(_unembedded, weights, None, (hidden,), hidden.ndim - 1)

    def _apply(
        self,
        function: Callable[..., T],
        weights: Any,
        adapter: Adapter | None,
        inputs: tuple[Any, ...],
        token_axes: int,
    ) -> T:
        """Calls `function(model, *inputs)` on a decoder that holds the weights and the adapter.

        The results' leading axes must be the first `token_axes` axes of the first input, and are sharded like them.
        """
        unfilled = Decoder(replace(self._architecture, images=None), jnp.float32)  # It reads only tokens.
        update = read_update(unfilled, weights)
        check_complete(unfilled, update)

        def run(update: WeightUpdate, adapter: Adapter | None, *inputs: Any) -> T:
            factors = {} if adapter is None else canonical_factors(adapter, unfilled, jnp)
            modules = {}
            for path, module in modules_of(unfilled).items():
                parts = jax.tree.map(jnp.asarray, update.parts[path])
                values = assemble(path, module, parts, lambda _, array: array)
                for index, pair in enumerate(factors.get(path, ())):
                    values[index] = Adapted(values[index], *pair) if pair else values[index]
                modules[path] = with_values(module, values)
            return function(with_modules(unfilled, modules), *inputs)

        result_sharding = P(*jax.typeof(inputs[0]).sharding.spec[:token_axes])
        return _sharded_by_the_compiler(run, (update, adapter, *inputs), result_sharding)

    def _inputs(self, tokens: Any, mask: Any) -> tuple[Any, Any]:
        tokens = _as_array(tokens)
        mask = _as_array(mask)
        architecture = self._architecture
        if tokens is None or not tokens.ndim or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError("tokens must be an array of token ids, [..., length]")
        if tokens.shape[-1] > architecture.max_length:
            raise ValueError(
                f"tokens has length {tokens.shape[-1]}, but the model's limit is {architecture.max_length}"
            )
        if mask is not None and mask.shape != tokens.shape:
            raise ValueError(f"mask has shape {mask.shape}, but tokens has {tokens.shape}")
        # An id that is on a device or traced cannot be checked here. The embedding makes a bad one NaN.
        if not isinstance(tokens, Array) and not isinstance(mask, Array):
            used = tokens if mask is None else tokens[mask != 0]
            out_of_range = used[(used < 0) | (used >= architecture.vocabulary)]
            if out_of_range.size:  # The check raises the usual error for the first of them.
                checks.integer("each id in tokens", int(out_of_range[0]), 0, architecture.vocabulary - 1)
        return jnp.asarray(tokens), None if mask is None else jnp.asarray(mask != 0)


def _as_array(value: Any) -> Any:
    return value if value is None or isinstance(value, Array) else np.asarray(value)


def _activations(
    model: Decoder, tokens: Array, mask: Array | None, wanted: list[int], edit: Edit | None
) -> Activations:
    ops = DenseOperations(mask)
    streams = []

    def after_layer(layer: int, hidden: Hidden) -> Hidden:
        edited = hidden if edit is None else edit(layer, hidden)
        if getattr(edited, "shape", None) != hidden.shape:
            raise ValueError(f"edit must return an array of shape {hidden.shape}, and did not for layer {layer}")
        streams.append(jnp.asarray(edited, hidden.dtype))
        return streams[-1]

    tokens = tokens if mask is None else jnp.where(mask, tokens, 0)
    hidden = model.hidden_states(tokens, ops.positions(tokens.shape[-1]), ops, after_layer)
    return Activations(_through_head(model, hidden), {layer: streams[layer] for layer in wanted})


def _unembedded(model: Decoder, hidden: Hidden) -> Float[Array, "*tokens vocabulary"]:
    return _through_head(model, model.head_input(LayerState(hidden, None, None), DenseOperations()))


def _through_head(model: Decoder, hidden: Hidden) -> Float[Array, "*tokens vocabulary"]:
    return hidden if model.architecture.pools else DenseOperations().linear(hidden, model.unembedding)[0]


def _sharded_by_the_compiler(run: Callable[..., T], arguments: tuple[Any, ...], results: P) -> T:
    """Calls `run`. On a mesh with explicit axes, the compiler chooses the shardings inside it.

    Otherwise JAX would require every product in the model to say how its result is sharded.
    """
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arguments)]
    if not (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)):
        return run(*arguments)
    sharding = NamedSharding(mesh, results)
    return jax.jit(jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=sharding))(*arguments)
