"""Routes the tokens and sorts their choices: in one launch for up to 32 tokens, and in two for more. XLA takes 7.

Sorting needs every token's choices, and only a block's own threads can wait for each other. So one block does it all
for a small bucket. A larger one is cut into runs of tokens, which one kernel routes and a second sorts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.launch import LANES, Ref, launch
from jax_engine.kernels.gpu.registers import WARPS, indices, load, store
from jax_engine.kernels.gpu.routing import sort, top_k
from jax_engine.kernels.gpu.warps import column_layout, row_layout, synchronize
from jax_engine.kernels.interface import Dispatch, Routing
from jax_engine.kernels.xla.backend import XlaBackend

_SHORTEST_RUN = 8
_MOST_LOGITS_IN_A_LANE = 16  # A block of eight threads has only 64 registers for each lane.


class _Routed(NamedTuple):
    choices: Ref
    weights: Ref


@dataclass(frozen=True)
class Router:
    """The kernels for one bucket. Each method that ends in `kernel` is the body of one. A warp has a token."""

    card: Card
    tokens: int
    experts: int
    top: int
    renormalized: bool
    held: int

    @property
    def length(self) -> int:
        """The tokens of a run. They are as few as give each multiprocessor one run at most."""
        if self.tokens <= sort.LONGEST_RUN:
            return self.tokens
        return min(sort.LONGEST_RUN, _SHORTEST_RUN * pl.cdiv(self.tokens, _SHORTEST_RUN * self.card.multiprocessors))

    @property
    def runs(self) -> int:
        return pl.cdiv(self.tokens, self.length)

    @property
    def threads(self) -> int:
        return self.length // WARPS

    def _first_token(self) -> Array:
        """The first of this thread's tokens."""
        return lax.axis_index("run") * self.length + lax.axis_index("thread") * WARPS

    def _route_run(self, logits: Ref, live: Array, routed: _Routed, masks: Ref, best: top_k.Best) -> None:
        run, thread, token = lax.axis_index("run"), lax.axis_index("thread"), self._first_token()
        in_bucket, in_run = pl.ds(token, WARPS), pl.ds(thread * WARPS, WARPS)

        @pl.when(self.runs == 1 or token < live)  # A small bucket would lose more by waiting for `live` than it saved.
        def _() -> None:
            found = top_k.choose(logits.at[in_bucket], self.top, self.renormalized)
            best.choices[in_run] = found.choices
            best.weights[in_run] = found.weights
            best.taken[in_run, : self.experts] = found.taken.astype(jnp.int32)

        synchronize()

        def gather_masks(experts: Any) -> None:
            bit = indices((self.length, LANES), 0, column_layout())
            bits = load(best.taken.at[:, experts], column_layout()) << bit
            masks[run, experts] = jnp.where(bit < live - run * self.length, bits, 0).sum(0)

        for part in range(pl.cdiv(self.experts, LANES)):
            pl.when(thread == part % self.threads)(partial(gather_masks, pl.ds(part * LANES, LANES)))

        @pl.when(token < self.tokens)
        def _() -> None:
            layout = row_layout(self.top)
            is_live = indices((WARPS, self.top), 0, layout) < live - token
            choices = load(best.choices.at[in_run, : self.top], layout)
            store(routed.choices.at[in_bucket], jnp.where(is_live, choices, 0))
            store(routed.weights.at[in_bucket], load(best.weights.at[in_run, : self.top], layout))

    def _route_kernel(self, logits: Ref, live_ref: Ref, routed: _Routed, masks: Ref, best: top_k.Best) -> None:
        self._route_run(logits, jnp.minimum(live_ref[0], self.tokens), routed, masks, best)

    def _sort_kernel(
        self, choices: Ref, masks: Ref, first_ref: Ref, live_ref: Ref, outputs: sort.Sorted, own: Ref, tally: sort.Tally
    ) -> None:
        first, live = first_ref[0], jnp.minimum(live_ref[0], self.tokens)
        token, in_run = self._first_token(), pl.ds(lax.axis_index("thread") * WARPS, WARPS)

        @pl.when(token < live)
        def _() -> None:
            own[in_run] = load(choices.at[pl.ds(token, WARPS)], row_layout(self.top))

        sort.sort_run(own, masks, first, live, outputs, tally, self.experts)

    def _route_and_sort_kernel(
        self,
        logits: Ref,
        first_ref: Ref,
        live_ref: Ref,
        routed: _Routed,
        outputs: sort.Sorted,
        masks: Ref,
        best: top_k.Best,
        tally: sort.Tally,
    ) -> None:
        first, live = first_ref[0], live_ref[0]
        synchronize()  # Without it, ptxas starts those loads only when the choices are made.
        live = jnp.minimum(live, self.tokens)
        self._route_run(logits, live, routed, masks, best)
        synchronize()
        sort.sort_run(best.choices, masks, first, live, outputs, tally, self.experts)

    def _launch(self, kernel: Callable[..., None], name: str, outputs: Any, scratch: Any) -> Callable[..., Any]:
        return launch(
            kernel,
            self.card,
            name=name,
            grid={"run": self.runs},
            outputs=outputs,
            scratch=scratch,
            threads=self.threads,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # Under the default, a single warp cannot load.
        )

    def __call__(self, logits: Array, first: Int[Array, " 1"], live: Int[Array, " 1"]) -> Routing:
        shape = self.tokens, self.top
        routed = _Routed(ShapeDtypeStruct(shape, jnp.int32), ShapeDtypeStruct(shape, jnp.float32))
        ordered = sort.Sorted.shapes(self.tokens, self.top, self.held)
        masks = ShapeDtypeStruct(sort.masks_shape(self.runs, self.experts), jnp.int32)
        best = top_k.Best.scratch(self.length, self.experts, self.top)
        tally = sort.Tally.scratch(self.experts)
        if self.runs == 1:
            scratch = plgpu.SMEM(masks.shape, masks.dtype), best, tally
            both = self._launch(self._route_and_sort_kernel, "route_and_sort", [routed, ordered], scratch)
            routed, ordered = both(logits, first, live)
        else:
            routed, masks = self._launch(self._route_kernel, "route", [routed, masks], [best])(logits, live)
            own = plgpu.SMEM((self.length, self.top), jnp.int32)
            sort_all = self._launch(self._sort_kernel, "sort", [ordered], [own, tally])
            (ordered,) = sort_all(routed.choices, masks, first, live)
        return Routing(routed.choices, routed.weights, Dispatch(ordered.rows, ordered.counts), ordered.served)


@partial(jax.jit, static_argnames=("card", "top", "renormalized", "held"))
def route_and_sort(
    card: Card,
    logits: Float[Array, "tokens experts"],
    top: int,
    renormalized: bool,
    first: Int[Array, ""] | int,
    held: int,
    live: Int[Array, ""],
) -> Routing:
    tokens, experts = logits.shape
    if tokens % WARPS or experts > _MOST_LOGITS_IN_A_LANE * top_k.lanes_for(experts):
        return XlaBackend().route_and_sort(logits, top, renormalized, first, held, live)
    router = Router(card, tokens, experts, top, renormalized, held)
    return router(logits, jnp.asarray(first, jnp.int32).reshape(1), live.reshape(1))
