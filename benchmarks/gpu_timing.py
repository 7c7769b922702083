"""Times work on the device without the host's cost of launching it, and measures the card's ceilings."""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

_RUNS = 10  # few enough that JAX lets them all be in flight
_LONG = 0.005  # seconds, beside which a launch costs nothing


class Clock:
    def __init__(self, smoke: bool) -> None:
        side = 64 if smoke else 8192
        square = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
        long = jnp.ones(8 * side**2, jnp.float32)
        # About 20 ms on an H100. It is bound by memory, so it does not lower the clock as a matrix product would.
        delay = jax.jit(lambda array: jax.lax.fori_loop(0, 16, lambda step, array: array * 0.5 + step, array))
        self._delay = lambda: delay(long)
        total, product = jax.jit(jnp.sum), jax.jit(jnp.dot)
        self.bytes_per_second = long.nbytes / self.seconds(lambda: total(long))
        self.operations_per_second = 2 * side**3 / self.seconds(lambda: product(square, square))

    def seconds(self, run: Callable[[], object]) -> float:
        jax.block_until_ready(run())
        plain = self._time(run, 1)
        return plain if plain > _LONG else statistics.median(self._time_queued(run) for _ in range(3))

    def _time(self, run: Callable[[], object], runs: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(runs)])
        return (time.perf_counter() - start) / runs

    def _time_queued(self, run: Callable[[], object]) -> float:
        """The runs are launched while the device is still busy, so it then goes through them without the host."""
        delayed = self._delay()
        *_, last = (run() for _ in range(_RUNS))
        if delayed.is_ready():  # The launch waited for the device, as a loop in XLA does. That wait is its real cost.
            jax.block_until_ready(last)
            return self._time(run, _RUNS)
        delayed.block_until_ready()
        start = time.perf_counter()
        jax.block_until_ready(last)
        return (time.perf_counter() - start) / _RUNS
