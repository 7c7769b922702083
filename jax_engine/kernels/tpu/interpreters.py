"""JAX's TPU kernels have no switch for running without a TPU, but each can be traced in one of these contexts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu

simulated_tpu = pltpu.force_tpu_interpret_mode


def _store_by_select(reference: Any, value: Array, *, mask: Array) -> None:
    reference[...] = jnp.where(mask, value, reference[...])


@contextmanager
def plain_interpreter() -> Iterator[None]:
    """The interpreter for the attention kernel, which reshapes a reference, as the simulated TPU cannot.

    This interpreter cannot mask a store to a view, so such stores are replaced with a select.
    """
    with pltpu.force_tpu_interpret_mode(True), mock.patch.object(pltpu, "store", _store_by_select):  # type: ignore[arg-type]
        yield
