from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.cpu.library import supported_instruction_sets
from jax_engine.kernels.dispatch import pad_to_tiles, sort_by_expert
from jax_engine.kernels.xla.backend import XlaBackend
from tests.kernels.cards import INTERPRETED
from tests.kernels.matrices import EVERY_ROUNDING, exact_inputs, pack, plain, quantized


@cache
def grouped(backend, experts):
    def run(x, packed, choices, live):
        dispatch, served = backend.sort_by_expert(choices, experts, live)
        return backend.grouped_linear(x, packed, dispatch).reshape(*choices.shape, -1), served

    return jax.jit(run, compiler_options=EVERY_ROUNDING)


def check(backend, packed, values, experts, choices, live=None, tolerance=1e-4, x=None):
    """Compares each served row with its token times its expert's dequantised matrix. Returns which are served."""
    choices, live = np.array(choices, np.int32), len(choices) if live is None else live
    x = exact_inputs(np.random.default_rng(0), len(choices), packed.inputs) if x is None else x
    got, served = jax.device_get(grouped(backend, experts)(x, packed, choices, np.int32(live)))
    np.testing.assert_array_equal(served, (choices >= 0) & (choices < experts) & (np.arange(len(x)) < live)[:, None])
    for expert in set(choices[served].tolist()):
        tokens, places = np.nonzero(served & (choices == expert))
        np.testing.assert_allclose(got[tokens, places], x[tokens] @ values(expert).T, atol=tolerance)
    return served


ROUTINGS = {
    "2 tokens at top 4": [[0, 3, 5, 7], [7, 1, 2, 6]],
    "17 tokens": [[token % 8] if token else [7] for token in range(17)],
    "17 tokens, all to the last expert": [[7]] * 17,
    "17 tokens, only the first and last experts": [[0]] + [[7]] * 16,
    "one row each, which needs the most tiles": [[0, 1, 2, 3], [4, 5, 6, 7]],
    "ids of -1 and of the expert count": [[0, 8, 5, 7], [7, -1, 2**31 - 1, 6]],
}


@pytest.mark.parametrize("form", [{"zeros": True, "group": 64}, {"bits": 8}, None], ids=["int4", "int8", "bfloat16"])
def test_awkward_routings_match_the_dense_reference(backend, form):
    random, shape = np.random.default_rng(0), (8, 40, 96)
    weight, values = quantized(random, shape, **form, backend=backend) if form else plain(random, shape, jnp.bfloat16)
    packed = pack(backend, [weight], stacked=True)
    for choices in ROUTINGS.values():
        assert check(backend, packed, values, 8, choices).sum() >= 5


def test_each_expert_takes_its_inputs_in_its_own_order(backend):
    random = np.random.default_rng(0)
    order = np.array([random.permutation(64) for _ in range(8)], np.int32)
    weight, values = quantized(random, (8, 40, 64), order=order, backend=backend)
    x = random.choice([-1.0, 1.0], (2, 64)).astype("f")
    check(backend, pack(backend, [weight], stacked=True), values, 8, ROUTINGS["2 tokens at top 4"], x=x)


def test_60_experts_of_2816_by_2048_in_groups_of_128(layout):
    if layout.name == "gpu" and INTERPRETED:
        pytest.skip("too slow to interpret")
    form = {"group": 128, "zeros": True, "scales": np.float32, "backend": layout}
    weight, values = quantized(np.random.default_rng(0), (60, 2816, 2048), **form)
    choices = [[59, 0, 31, 58], [30, 59, 1, 0]]
    check(layout, pack(layout, [weight], stacked=True), values, 60, choices, tolerance=1e-3)


def test_a_row_has_the_same_bits_whoever_shares_its_expert(native):
    random = np.random.default_rng(0)
    packed = pack(native, [quantized(random, (3, 70, 100))[0]], stacked=True)
    x, choices = random.normal(size=(60, 100)).astype("f"), random.integers(0, 3, (60, 2), np.int32)
    together = np.asarray(grouped(native, 3)(x, packed, choices, np.int32(60))[0])
    for token in range(60):
        alone, _ = grouped(replace(native, threads=1), 3)(
            np.roll(x, -token, 0), packed, np.roll(choices, -token, 0), np.int32(1)
        )
        assert np.asarray(alone)[0].tobytes() == together[token].tobytes()


SHAPES = st.tuples(st.integers(1, 9), st.integers(1, 70), st.integers(1, 140), st.integers(1, 40), st.integers(1, 4))


def check_shape(backend, seed, experts, outputs, inputs, tokens, top):
    random = np.random.default_rng(seed)
    form = {
        "bits": random.choice([4, 8]).item(),
        "group": random.choice([32, 64, 96, 128]).item(),
        "zeros": random.random() < 0.5,
    }
    weight, values = quantized(random, (experts, outputs, inputs), **form, backend=backend)
    choices = random.integers(-1, experts + 1, (tokens, top))
    check(backend, pack(backend, [weight], stacked=True), values, experts, choices, random.integers(tokens + 1))


@pytest.mark.usefixtures("quick_compilation")
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.integers(0, 99), SHAPES)
def test_any_shape_matches_the_dense_reference(data, seed, shape):
    sets = supported_instruction_sets()
    check_shape(data.draw(st.sampled_from([*(CpuBackend(name, 3) for name in sets), XlaBackend()])), seed, *shape)


@pytest.mark.parametrize(("tokens", "top", "experts"), [(2, 4, 60), (17, 1, 8), (129, 1, 8), (33, 3, 1)])
@pytest.mark.usefixtures("quick_compilation")
def test_tiles_hold_each_served_row_once_and_no_index_out_of_range(tokens, top, experts):
    tile = jax.jit(lambda choices, live: pad_to_tiles(sort_by_expert(choices, experts, live)[0], 16))
    random = np.random.default_rng(0)
    for live in [tokens] * 20 + list(range(tokens)):
        choices = random.choice(experts + 1, (tokens, top), p=random.dirichlet([0.5] * (experts + 1))).astype(np.int32)
        tiles = jax.device_get(tile(choices, np.int32(live)))
        flat = choices.ravel()
        assert sorted(tiles.rows[tiles.valid]) == [row for row in range(live * top) if flat[row] < experts]
        assert (flat[tiles.rows] == tiles.experts[:, None])[tiles.valid].all()
        assert tiles.valid.any(1).tolist() == [index < tiles.live for index in range(len(tiles.valid))]
        assert tiles.live <= len(tiles.valid)
        assert set(tiles.experts.tolist()) <= set(range(experts)) and set(tiles.rows.flat) <= set(range(len(flat)))
