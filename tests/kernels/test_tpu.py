"""The TPU back end in Pallas's interpreters, which fill unwritten memory with NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jax_engine.kernels.tpu import attention, linear
from jax_engine.kernels.tpu.backend import TpuBackend
from tests.kernels.experts import ROUTINGS, check_grouped, grouped
from tests.kernels.matrices import EVERY_ROUNDING, GATED, exact_inputs, pack, plain, quantized
from tests.kernels.sequences import Case, through_a_shared_pool

pytestmark = pytest.mark.usefixtures("quick_compilation")
TPU = TpuBackend(interpret=True)


def test_padded_heads_over_stale_pages_match_dense_attention_beside_a_nan():
    case = Case([270, 1, 37], 6, 3, 20, 128)
    for part in case.data[1]:
        part[:] = np.nan
    long, poisoned, short = case.run(TPU, jnp.bfloat16, lambda: 90)
    assert np.isnan(poisoned).all()
    np.testing.assert_allclose(long, case.expected(0), atol=0.05)
    np.testing.assert_allclose(short, case.expected(2), atol=0.05)


def test_a_window_over_a_page_table_too_large_for_one_call_matches_dense_attention(monkeypatch):
    monkeypatch.setattr(attention, "_TABLE_ENTRIES", 8)
    case = Case([3, 37, 330], 2, 1, 16, 64, window=21)
    for sequence, got in enumerate(case.run(TPU, jnp.float32, lambda: 85, frees_pages=True)):
        np.testing.assert_allclose(got, case.expected(sequence), atol=2e-5)


def test_a_shared_pool_with_sinks_partial_rope_and_freed_pages_matches_dense_attention():
    case = Case([70, 3], 6, 3, 16, 16, window=21, rotated=4)
    sinks = jnp.linspace(-2, 5, 6)
    attend = through_a_shared_pool(TPU, case.window, sinks)
    for sequence, got in enumerate(case.run(TPU, jnp.float32, lambda: 40, attend, frees_pages=True)):
        np.testing.assert_allclose(got, case.expected(sequence, sinks=sinks), atol=2e-5)


def test_images_match_dense_attention_beside_text_from_the_causal_kernel():
    images = [[range(3, 25), range(50, 70)], []]
    case = Case([70, 3], 4, 2, 16, 16, window=21, images=images)
    outputs = case.run(TPU, jnp.float32, lambda: 60, frees_pages=True)
    for sequence, got in enumerate(outputs):
        np.testing.assert_allclose(got, case.expected(sequence), atol=2e-5)


def test_an_int8_pool_matches_dense_attention():
    case = Case([40, 3], 4, 2, 16, 16, rotated=0)
    for sequence, got in enumerate(case.run(TPU, jnp.int8, lambda: 30)):
        np.testing.assert_allclose(got, case.expected(sequence, cache_dtype=jnp.int8), atol=2e-5)


def test_a_shared_pool_whose_padding_hides_its_kv_heads_is_refused():
    with pytest.raises(ValueError, match=r"which of \[3, 4\] KV heads"):
        attention.count_kv_heads(TPU.pool_shape(2, 3, 16, 16, jnp.float32), 12)


def test_heads_too_large_for_the_kernel_match_dense_attention():
    case = Case([40, 3], 4, 2, 256, 16)
    for sequence, got in enumerate(case.run(TPU, jnp.bfloat16, lambda: 25)):
        np.testing.assert_allclose(got, case.expected(sequence), atol=0.05)


def rounded(values):
    return lambda expert=...: values(expert).astype(jnp.bfloat16).astype("f")


def test_awkward_routings_match_the_dense_reference():
    weight, values = plain(np.random.default_rng(0), (8, 40, 96), jnp.bfloat16)
    packed = pack(TPU, [weight], stacked=True)
    for choices in ROUTINGS.values():
        if len(choices) == 2:
            assert check_grouped(TPU, packed, values, 8, choices).sum() >= 5
    assert not check_grouped(TPU, packed, values, 8, ROUTINGS["2 tokens at top 4"], live=0).any()


@pytest.mark.parametrize(("tokens", "scheme"), [(2, {"zeros": True, "group": 64}), (70, {"bits": 8})])
def test_quantised_experts_match_their_weights_rounded_to_bfloat16(tokens, scheme):
    random = np.random.default_rng(0)
    weight, values = quantized(random, (3, 40, 90), **scheme)
    check_grouped(TPU, pack(TPU, [weight], stacked=True), rounded(values), 3, random.integers(-1, 4, (tokens, 4)))


def test_a_quantised_table_in_its_own_order_embeds_and_multiplies_in_parts(monkeypatch):
    monkeypatch.setattr(linear, "_DEQUANTIZED_AT_ONCE", 1)
    random = np.random.default_rng(0)
    order = random.permutation(64).astype(np.int32)
    weight, values = quantized(random, (140, 64), order=order)
    packed = pack(TPU, [weight])
    x = exact_inputs(random, 5, 64)
    ids = np.array([39, 0, 7], np.int32)
    (got,) = jax.jit(TPU.linear, compiler_options=EVERY_ROUNDING)(x, packed, 5)
    np.testing.assert_allclose(got, x @ rounded(values)().T, atol=1e-4)
    np.testing.assert_array_equal(jax.jit(TPU.embed)(ids, packed), values()[ids])


def test_gated_experts_with_biases_over_partial_tiles_keep_a_nan_in_its_own_rows():
    random = np.random.default_rng(0)
    shape = (3, 300, 1152)
    gate, _ = plain(random, shape, np.float32)
    up, _ = plain(random, shape, np.float32)
    biases = random.normal(size=(2, *shape[:2])).astype("f")
    packed = pack(TPU, [gate, up], GATED, stacked=True, biases=biases)
    x = exact_inputs(random, 150, shape[2])
    choices = random.integers(0, 3, (150, 2), np.int32)
    x[7] = x[100:] = np.nan
    got, served = jax.device_get(grouped(TPU, 3)(x, packed, choices, np.int32(100)))
    gates, ups = (np.einsum("ti,eoi->teo", x, w, optimize=True) + b for w, b in zip((gate, up), biases, strict=True))
    expected = np.take_along_axis(gates * expit(gates) * ups, choices[..., None], axis=1)
    np.testing.assert_allclose(got, np.where(served[..., None], expected, 0), atol=1e-4)
