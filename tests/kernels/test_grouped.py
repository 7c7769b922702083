from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.special import expit

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.cpu.library import supported_instruction_sets
from jax_engine.kernels.dispatch import pad_to_tiles, sort_by_expert
from jax_engine.kernels.xla.backend import XlaBackend
from tests.kernels.cards import INTERPRETED
from tests.kernels.experts import ROUTINGS, check_grouped, grouped
from tests.kernels.matrices import GATED, encoded, exact_inputs, pack, plain, quantized


@pytest.mark.parametrize("scheme", [{"zeros": True, "group": 64}, {"bits": 8}, None], ids=["int4", "int8", "bfloat16"])
def test_awkward_routings_match_the_dense_reference(backend, scheme):
    random = np.random.default_rng(0)
    shape = (8, 40, 96)
    weight, values = (
        quantized(random, shape, **scheme, backend=backend) if scheme else plain(random, shape, jnp.bfloat16)
    )
    packed = pack(backend, [weight], stacked=True)
    for choices in ROUTINGS.values():
        assert check_grouped(backend, packed, values, 8, choices).sum() >= 5


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K", "NVFP4", "FP8_BLOCK"])
def test_each_gated_expert_reads_its_own_scales(native, name):
    random = np.random.default_rng(0)
    (gate, gate_values), (up, up_values) = (encoded(random, (3, 41, 600), name) for _ in "gu")
    x = exact_inputs(random, 20, 600)
    choices = np.array([[2]] * 16 + [[0]] * 3 + [[1]], np.int32)
    got, _ = grouped(native, 3)(x, pack(native, [gate, up], GATED, stacked=True), choices, np.int32(20))
    gates, ups = (np.einsum("toi,ti->to", values()[choices[:, 0]], x) for values in (gate_values, up_values))
    np.testing.assert_allclose(np.asarray(got)[:, 0], gates * expit(gates) * ups, atol=1e-4)


def test_each_expert_takes_its_inputs_in_its_own_order(backend):
    random = np.random.default_rng(0)
    order = np.array([random.permutation(64) for _ in range(8)], np.int32)
    weight, values = quantized(random, (8, 40, 64), order=order, backend=backend)
    x = random.choice([-1.0, 1.0], (2, 64)).astype("f")
    check_grouped(backend, pack(backend, [weight], stacked=True), values, 8, ROUTINGS["2 tokens at top 4"], x=x)


def test_60_experts_of_2816_by_2048_in_groups_of_128(layout):
    if layout.name == "gpu" and INTERPRETED:
        pytest.skip("too slow to interpret")
    scheme = {"group": 128, "zeros": True, "scales": np.float32, "backend": layout}
    weight, values = quantized(np.random.default_rng(0), (60, 2816, 2048), **scheme)
    choices = [[59, 0, 31, 58], [30, 59, 1, 0]]
    check_grouped(layout, pack(layout, [weight], stacked=True), values, 60, choices, tolerance=1e-3)


def test_a_row_has_the_same_bits_whoever_shares_its_expert(native):
    random = np.random.default_rng(0)
    packed = pack(native, [quantized(random, (3, 70, 100))[0]], stacked=True)
    x = random.normal(size=(60, 100)).astype("f")
    choices = random.integers(0, 3, (60, 2), np.int32)
    together = np.asarray(grouped(native, 3)(x, packed, choices, np.int32(60))[0])
    for token in range(60):
        alone, _ = grouped(replace(native, threads=1), 3)(
            np.roll(x, -token, 0), packed, np.roll(choices, -token, 0), np.int32(1)
        )
        assert np.asarray(alone)[0].tobytes() == together[token].tobytes()


SHAPES = st.tuples(st.integers(1, 9), st.integers(1, 70), st.integers(1, 140), st.integers(1, 40), st.integers(1, 4))


def check_shape(backend, seed, experts, outputs, inputs, tokens, top):
    random = np.random.default_rng(seed)
    scheme = {
        "bits": random.choice([4, 8]).item(),
        "group": random.choice([32, 64, 96, 128]).item(),
        "zeros": random.random() < 0.5,
    }
    weight, values = quantized(random, (experts, outputs, inputs), **scheme, backend=backend)
    choices = random.integers(-1, experts + 1, (tokens, top))
    check_grouped(backend, pack(backend, [weight], stacked=True), values, experts, choices, random.integers(tokens + 1))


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
