"""What the runner's compiler options and its estimate of memory come to, for a pool that fills an abstract H100."""

import re

import pytest

from jax_engine.runner.step_memory import compiled_step_bytes, estimated_step_bytes
from tests.devices import abstract
from tests.devices.targets import LAYERS, LLAMA, Target


class FullCard(Target):
    pool_bytes = 66 * 2**30 // LAYERS


@pytest.fixture(scope="module", params=["H100"])
def programs(request):
    _, programs = FullCard(request.param, 1, LLAMA).build(abstract.devices(request.param))
    with abstract.assembled_kernels():
        programs.compile(programs.buckets.sizes[-1:])
    return programs


def test_plain_products_are_not_left_to_xlas_untuned_tiles(programs):
    for program in programs.executables.values():
        assert not re.search(r'"kind":"__triton\w*gemm', program.as_text())


def test_nothing_is_computed_twice(programs):
    for program in programs.executables.values():
        assert not re.search(r"\.remat\d* = ", program.as_text())


def test_the_estimate_covers_the_largest_step_so_it_is_compiled_once(programs):
    assert compiled_step_bytes(programs) <= estimated_step_bytes(programs) < 2 * 2**30
