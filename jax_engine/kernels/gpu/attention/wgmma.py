"""The attention kernel for Hopper, with specialised warpgroups as in FlashAttention-3.

One thread only copies. It runs ahead of the others from one task into the next, so the memory stays busy while they
finish a tile. With two multiplying threads, one has the tensor cores while the other takes its softmax.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.kernels.gpu.attention.chain import launch_in_chain
from jax_engine.kernels.gpu.attention.layouts import PRODUCT, load
from jax_engine.kernels.gpu.attention.plan import ROWS, AttentionPlan
from jax_engine.kernels.gpu.attention.results import AttentionResults, Staging, store_results
from jax_engine.kernels.gpu.attention.splits import Task, for_each_task
from jax_engine.kernels.gpu.attention.tile import KEYS, VALUES, AttentionInputs, OnlineSoftmax, QueryTile, copy_tokens
from jax_engine.kernels.gpu.launch import Ref, swizzled

# Each of three threads starts with 168 registers a lane, and the copying one gives most of its to the other two.
_REGISTERS = 3 * 168


class _Ring(NamedTuple):
    """A ring buffer of keys or of values. Its barriers say when a stage has been filled, and when it has been read."""

    stages: Ref
    filled: Ref
    emptied: Ref


def _copy(plan: AttentionPlan, inputs: AttentionInputs, keys: _Ring, values: _Ring) -> None:
    def copy_task(task: Task, subtask: Array, steps_done: Array) -> Array:
        tile = QueryTile(plan, inputs, task, subtask)

        def copy_step(step: Array, steps_done: Array) -> Array:
            pages = tile.find_pages(step)
            stage = lax.rem(steps_done, plan.stages)
            for kind, ring in ((KEYS, keys), (VALUES, values)):
                pl.when(steps_done >= plan.stages)(partial(plgpu.barrier_wait, ring.emptied.at[stage]))
                tile.start_copies(kind, pages, ring.stages.at[stage], ring.filled.at[stage])
            return steps_done + 1

        return lax.fori_loop(*tile.steps(), copy_step, steps_done)

    for_each_task(inputs.tasks, plan.subtasks, plan.blocks, copy_task, jnp.int32(0))


def _multiply(
    plan: AttentionPlan,
    inputs: AttentionInputs,
    results: AttentionResults,
    keys: _Ring,
    values: _Ring,
    queries: Ref,
    staging: Staging,
    turn: Ref,
) -> None:
    thread = lax.axis_index("thread")

    def swap_roles() -> None:
        """Swaps the threads between the tensor cores and the softmax. Thread 1 runs one swap behind thread 0."""
        if plan.threads > 1:
            plgpu.barrier_arrive(turn)
            plgpu.barrier_wait(turn)

    def attend_task(task: Task, subtask: Array, steps_done: Array) -> Array:
        tile = QueryTile(plan, inputs, task, subtask, thread * plan.heads.thread_tokens)

        def add_step(step: Array, carry: tuple[OnlineSoftmax, Array]) -> tuple[OnlineSoftmax, Array]:
            state, steps_done = carry
            stage = lax.rem(steps_done, plan.stages)

            def score(scores: Ref) -> Array:
                plgpu.wgmma(scores, queries.at[thread], keys.stages.at[stage].transpose((1, 0)))
                swap_roles()
                return scores[...]

            plgpu.barrier_wait(keys.filled.at[stage])
            scores = pl.run_scoped(score, plgpu.ACC((ROWS, plan.splits.keys), jnp.float32))
            plgpu.barrier_arrive(keys.emptied.at[stage])
            # The barrier keeps LLVM from moving the softmax past the next swap. The branch below does so for ptxas.
            weights, state = lax.optimization_barrier(tile.softmax_step(step, scores, state))
            plgpu.barrier_wait(values.filled.at[stage])

            @pl.when((thread == 0) & tile.has_stale_values(step))
            def _() -> None:
                tile.clear_stale_values(step, values.stages.at[stage])
                plgpu.commit_smem()

            swap_roles()
            add_values = pl.run_state(lambda weighted: plgpu.wgmma(weighted, weights, values.stages.at[stage]))
            weighted = add_values(plgpu.ACC.init(state.weighted))
            plgpu.barrier_arrive(values.emptied.at[stage])
            return state._replace(weighted=weighted), steps_done + 1

        # A tile starts at any row, and TMA fills swizzled memory only from a multiple of 8.
        queries[thread] = load(tile.queries(), PRODUCT)
        plgpu.commit_smem()
        pl.when(thread == 1)(swap_roles)
        softmax, steps_done = lax.fori_loop(*tile.steps(), add_step, (tile.initial_softmax(), steps_done))
        pl.when(thread == 0)(swap_roles)
        store_results(tile, softmax, results, staging, thread)
        return steps_done

    for_each_task(inputs.tasks, plan.subtasks, plan.blocks, attend_task, jnp.int32(0))


def _attend(
    plan: AttentionPlan, inputs: AttentionInputs, results: AttentionResults, keys: _Ring, values: _Ring, *scratch: Any
) -> None:
    copying_registers = 40 if plan.part_width <= 128 else 24  # A wider head has fewer pages in a step.

    def multiply() -> None:
        if plan.threads > 1:
            plgpu.set_max_registers((_REGISTERS - copying_registers) // 2, action="increase")
        _multiply(plan, inputs, results, keys, values, *scratch)

    def copy() -> None:
        if plan.threads > 1:
            plgpu.set_max_registers(copying_registers, action="decrease")
        _copy(plan, inputs, keys, values)

    lax.cond(lax.axis_index("thread") < plan.threads, multiply, copy)


def attend_tasks(plan: AttentionPlan, inputs: AttentionInputs, results: AttentionResults) -> AttentionResults:
    width = plan.heads.width
    keys = plan.splits.keys
    dtype = inputs.pool.dtype
    row_bytes = 2 * math.gcd(width, 64)

    def ring(columns: int, row_bytes: int) -> _Ring:
        filled = plgpu.Barrier(num_arrivals=keys // copy_tokens(plan, inputs.pool), num_barriers=plan.stages)
        emptied = plgpu.Barrier(num_arrivals=plan.threads, num_barriers=plan.stages)
        return _Ring(swizzled((plan.stages, keys, columns), dtype, row_bytes), filled, emptied)

    scratch = [
        ring(width, row_bytes),
        ring(plan.part_width, 2 * math.gcd(plan.part_width, keys, 64)),
        swizzled((plan.threads, ROWS, width), dtype, row_bytes),
        Staging.scratch(plan),
        plgpu.Barrier(num_arrivals=plan.threads),
    ]
    kernel = launch_in_chain(
        partial(_attend, plan),
        plan.card,
        name="attend",
        grid={"block": plan.blocks},
        outputs=[results],
        scratch=scratch,
        threads=plan.threads + 1,
        approx_math=True,
    )
    return kernel(inputs)[0]
