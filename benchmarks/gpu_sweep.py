"""Times each GPU kernel beside its baselines and the card's ceiling, then with one tile size changed at a time.

The ceiling of a call is the longer of its bytes at the measured read rate and its operations at the measured rate of a
large bfloat16 product. Run it through benchmarks/gpu.py.
"""

import argparse
import math
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_cases import Case, all_cases
from benchmarks.gpu_timing import Clock
from jax_engine.kernels.gpu.backend import GpuBackend
from jax_engine.kernels.interface import Backend
from jax_engine.kernels.xla.backend import XlaBackend

# For each kind of tiles, the changes to try, likeliest first.
CHANGES: dict[str, list[dict[str, int]]] = {
    "attention_tiles": [
        *({"keys": keys} for keys in (128, 32)),
        *({"stages": stages} for stages in (3, 7)),
        *({"blocks": blocks} for blocks in (512, 2048)),
        *({"request_blocks": blocks} for blocks in (512, 128)),
        {"warps": 8, "tall_rows": 128},
        {"warps": 2, "tall_rows": 32},
        {"span": 512},
    ],
    "linear_tiles": [
        {"warps": 4, "outputs": 64, "blocks": 528},
        {"warps": 4},
        {"stages": 4},
        *({"blocks": blocks} for blocks in (528, 1056, 132)),
        {"step_bytes": 64 * 1024},
        {"depth": 128, "stages": 5},
        {"rows": 256, "step_bytes": 48 * 1024},
        {"outputs": 256, "step_bytes": 48 * 1024},
        {"rows": 64},
    ],
    "sample_tiles": [
        *({"split": split} for split in (8192, 2048)),
        {"warps": 4},
        {"rows": 128},
        {"edges": 16},
    ],
}
_BEYOND_CACHE = 400e6  # bytes: three times the L2 cache of a B200
_OPERATIONS_PER_BYTE = 300  # Above about this, arithmetic sets the time, and the cache matters little.
_TOLERANCE = 0.02  # of the result's length. Rounding both operands of a product to bfloat16 costs about 0.003.


class Layers:
    """Copies of a case's arrays, so that each call reads from memory as it does in a step, and not from the cache."""

    def __init__(self, case: Case, most: int) -> None:
        work = max(case.bytes, case.operations / _OPERATIONS_PER_BYTE)
        # The sampler, which has no products, does find its logits in the cache: a step has just written them.
        self.case, self.count = case, min(most, math.ceil(_BEYOND_CACHE / work)) if case.operations else 1
        self.layers, self.states = jax.tree.map(jnp.copy, ([case.layer] * self.count, [case.state] * self.count))
        self.shapes = jax.eval_shape(lambda: (case.shared, self.layers, self.states))

    def compile(self, backend: Backend, **options: Any) -> Callable[..., Any]:
        call = jax.jit(partial(self.case.call, backend))

        def through_layers(shared: Any, layers: list, states: list) -> tuple[list, list]:
            return tuple(map(list, zip(*map(partial(call, shared), layers, states), strict=True)))

        return jax.jit(through_layers, donate_argnums=2).lower(*self.shapes).compile(options)

    def measure(self, compiled: Future, clock: Clock) -> tuple[float, np.ndarray]:
        """The seconds of one call, and its result."""

        def run() -> jax.Array:
            results, self.states = compiled.result()(self.case.shared, self.layers, self.states)
            return results[-1]

        return clock.seconds(run) / self.count, np.asarray(run(), np.float32)


def attempt(layers: Layers, compiled: Future, clock: Clock, expected: np.ndarray) -> float | str:
    """The seconds of one call, or why they do not count."""
    if error := compiled.exception():
        return f"does not compile: {str(error).partition(chr(10))[0][:120]}"
    seconds, result = layers.measure(compiled, clock)
    distance = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    return seconds if distance <= _TOLERANCE else f"is WRONG: {distance:.1%} away from XLA's result"


def against_target(figure: float, target: float | None, style: str) -> str:
    verdict = "" if target is None else f" (target {target:{style}}: {'met' if figure >= target else 'MISSED'})"
    return f"{figure:{style}}{verdict}"


def sweep(case: Case, clock: Clock, pool: ThreadPoolExecutor, deadline: float, smoke: bool) -> bool:
    """Prints the case's figures, and returns whether the kernel works with its default tiles."""
    backend, most = GpuBackend(interpret=smoke), 2 if smoke else 16
    layers, plain = Layers(case, most), case.plain and Layers(case.plain, most)
    default, xla = pool.submit(layers.compile, backend), pool.submit(layers.compile, XlaBackend())
    cublas = plain and pool.submit(plain.compile, XlaBackend(), xla_gpu_enable_triton_gemm=False)
    candidates = {}
    for change in CHANGES[case.tiles][: 1 if smoke else None]:
        changed = replace(backend, **{case.tiles: replace(getattr(backend, case.tiles), **change)})
        candidates[" ".join(f"{name}={value}" for name, value in change.items())] = pool.submit(layers.compile, changed)
    wait(candidates.values(), deadline - time.monotonic())
    started = {name: compiled for name, compiled in candidates.items() if not compiled.cancel()}
    wait(filter(None, [default, xla, cublas, *started.values()]))  # The compiler's own trials would disturb a timing.

    xla_seconds, expected = layers.measure(xla, clock)
    cublas_seconds = plain and plain.measure(cublas, clock)[0]
    ceiling = max(case.bytes / clock.bytes_per_second, case.operations / clock.operations_per_second)
    baselines = f", cuBLAS bf16 {cublas_seconds * 1e6:.1f} us" if plain else ""
    print(f"\n{case.name}: ceiling {ceiling * 1e6:.1f} us, XLA {xla_seconds * 1e6:.1f} us{baselines}")
    works = False
    for name, compiled in ({"default": default} | started).items():
        seconds = attempt(layers, compiled, clock, expected)
        if isinstance(seconds, str):
            print(f"  {name:34} {seconds}")
            continue
        works |= compiled is default
        figures = [f"{seconds * 1e6:9.1f} us", f"{xla_seconds / seconds:5.1f} x XLA"]
        figures += [f"share of ceiling {against_target(ceiling / seconds, case.target_share, '.0%')}"]
        figures += [f"times bf16 {against_target(cublas_seconds / seconds, case.target_gain, '.2f')}"] if plain else []
        print(f"  {name:34}", ", ".join(figures))
    if len(started) < len(candidates):
        print(f"  There was no time for {len(candidates) - len(started)} more.")
    return works


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    end, clock, cases = time.monotonic() + options.seconds, Clock(options.smoke), all_cases(options.smoke)
    rates = f"{clock.bytes_per_second / 1e9:.0f} GB/s read, {clock.operations_per_second / 1e12:.0f} TFLOP/s in bf16"
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}: {rates}")
    works = []
    with ThreadPoolExecutor(1 if options.smoke else 6) as pool:
        for index, make in enumerate(cases):
            # Candidates may start in the first half of the case's share. The rest is for finishing and timing them.
            deadline = time.monotonic() + (end - time.monotonic()) / (len(cases) - index) / 2
            try:
                works.append(sweep(make(), clock, pool, deadline, options.smoke))
            except jax.errors.JaxRuntimeError:  # The other cases may still run.
                traceback.print_exc()
                works.append(False)
    sys.exit(not all(works))


if __name__ == "__main__":
    main()
