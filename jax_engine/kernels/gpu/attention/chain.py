"""Launches attention's consecutive kernels so that each is set up while the one before it still runs."""

from collections.abc import Callable
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.launch import launch


def launch_in_chain(kernel: Callable[..., None], card: Card, **options: Any) -> Callable[..., Any]:
    """From Hopper on, this is a programmatic dependent launch. Every block waits before it touches global memory.

    The kernel names every layout itself. Mosaic's search for layouts is slow, and finds none for `spread_layout`.
    """

    def wait_and_run(*refs: Any) -> None:
        if card.has_tma:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        kernel(*refs)

    return launch(wait_and_run, card, lowering_semantics=plgpu.LoweringSemantics.Lane, **options)
