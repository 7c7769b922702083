"""The interface of the operations that the decoder is written in.

dense.py implements it in differentiable JAX. The engine runs the same decoder with `PagedOperations`, in
runner/paged.py, which uses kernels and the pools. Between operations a layer may use elementwise JAX and reshapes, but
no reduction, since XLA's order of summing depends on the bucket.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import ConvolutionActivation, HeadNorms, Recurrence, RecurrenceWeights, SigmoidRouter
from jax_engine.model.layers import Norm, Parameters
from jax_engine.model.rope import Rope

Hidden = Float[Array, "*tokens width"]
Heads = Float[Array, "*tokens heads head_size"]
# The residual stream, as the two terms of hidden + update. The next norm does that addition, which saves a pass.
Residual = tuple[Hidden, Hidden]


class RecurrentPools(NamedTuple):
    """The pools of a layer that calls `convolve`, `recur` or both. A layer that attends has a single array."""

    convolution: Any = None
    recurrence: Any = None


class Router(NamedTuple):
    """How a mixture chooses and weighs its experts. The fields are as in `Experts`."""

    per_token: int
    renormalized: bool
    sigmoid: SigmoidRouter | None = None
    scale: float = 1
    expert_scales: Float[Array, " experts"] | None = None

    def scaled(self, weights: Float[Array, "*tokens top"], choices: Int[Array, "*tokens top"]) -> Array:
        if self.expert_scales is not None:
            experts, _ = checked_index(choices, len(self.expert_scales))  # A padding row may hold any choice.
            weights = weights * self.expert_scales[experts]
        return weights if self.scale == 1 else weights * self.scale


def in_groups(inputs: Hidden, gates: Hidden, gains: Float[Array, " _width"], size: int) -> tuple[Array, Array, Array]:
    """The operands of `Operations.gated_norm`, in the shapes that its kernel takes."""
    shape = (*inputs.shape[:-1], inputs.shape[-1] // size, size)
    return inputs.reshape(shape), gates.reshape(shape), jnp.broadcast_to(gains.reshape(-1, size), shape[-2:])


class Operations(Protocol):
    """What a layer may do with its weights. `Backend`'s methods of the same names give the formulas.

    A module of type `Any` is a `Linear` for the dense operations, and a `PlacedLinear` for the paged ones. `layer` is
    the index of the layer whose pools an operation uses.
    """

    def positions(self, length: int) -> Int[Array, "*tokens"]:
        """Each token's position in its sequence. `length` is that of the last axis of tokens."""

    def embed(self, ids: Int[Array, "*tokens"], module: Any) -> Hidden: ...

    def linear(self, inputs: Hidden, module: Any) -> tuple[Hidden, ...]:
        """A product for each of the module's matrices, or just one if its fusion is gated."""

    def linear_by_head(self, inputs: Heads, module: Any) -> Heads:
        """Multiplies each head by a matrix of its own. The module is a stack of them, which is split by "experts"."""

    def experts(self, inputs: Hidden, logits: Hidden, router: Router, up: Any, down: Any) -> Hidden:
        """The weighted sum of the experts that each token's router logits choose."""

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        """Returns the norm of hidden + update, and also that sum."""

    def weightless_norm(self, inputs: Hidden, epsilon: float) -> Hidden:
        """An RMS norm of the last axis, with no gains."""

    def norm_and_linear(
        self, hidden: Hidden, update: Hidden | None, norm: Norm, module: Any
    ) -> tuple[tuple[Hidden, ...], Hidden]:
        """`norm` and then `linear`, which a back end may fuse. Returns the products, and hidden + update."""

    def gated_norm(
        self, inputs: Hidden, gates: Hidden, gains: Float[Array, " _width"], size: int, epsilon: float, gate_first: bool
    ) -> Hidden:
        """A gated norm of each group of `size` features, even if a group is divided between devices.

        The gains are those of every feature, divided as the inputs are, or those of one group that all groups share.
        """

    def attend(
        self,
        queries: Heads,
        keys: Heads | None,
        values: Heads | None,
        norms: HeadNorms | None,
        *,
        sinks: Float[Array, " heads"] | None,
        rope: Rope,
        scale: float,
        window: int | None,
        layer: int,
    ) -> Heads:
        """Applies the heads' norms and RoPE, and attends causally. With no keys and values, it reads `layer`'s."""

    def attend_bidirectional(self, queries: Heads, keys: Heads, values: Heads, *, scale: float) -> Heads:
        """Each token attends to the whole of its sequence, with no RoPE and no cache."""

    def attend_latent(self, queries: Heads, keys: Hidden, *, rope: Rope, scale: float, layer: int) -> Heads:
        """Attends to one key for all the heads, whose features after the rotated ones are also the value."""

    def convolve(
        self, inputs: tuple[Hidden, ...], module: Parameters, activation: ConvolutionActivation, layer: int
    ) -> tuple[Hidden, ...]:
        """A causal convolution over tokens. The module has a weight of [channels, taps] for each of the inputs."""

    def recur(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        steps: Hidden,
        strengths: Hidden | None,
        weights: RecurrenceWeights,
        kind: Recurrence,
        layer: int,
    ) -> Heads: ...


def optional_norm(hidden: Hidden, norm: Norm | None, ops: Operations) -> Hidden:
    return hidden if norm is None else ops.norm(hidden, None, norm)[0]
