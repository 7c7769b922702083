from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jax_engine.kernels.quantized import TABLES, Quantized, dequantize, pack_codes
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.weights.quantization.quantize import quantize
from tests.kernels.instruction_sets import NATIVE
from tests.kernels.matrices import EVERY_ROUNDING, FORMATS, GATED, encoded, exact_inputs, pack, quantized

ORDER = np.random.default_rng(0).permutation(192).astype(np.int32)
SCHEMES = {
    "4 bits, a short last run": (75, {}),
    "8 bits, a short last run": (75, {"bits": 8}),
    "4 bits, zeros, a short last group": (160, {"group": 128, "zeros": True, "scales": np.float32}),
    "8 bits, zeros, reordered": (192, {"bits": 8, "group": 64, "zeros": True, "order": ORDER}),
}


def multiplier(backend, packed):
    linear = jax.jit(backend.linear, compiler_options=EVERY_ROUNDING)
    return lambda x, live: np.concatenate([np.asarray(part)[:live] for part in linear(x, packed, np.int32(live))], 1)


@pytest.mark.parametrize(("depth", "scheme"), SCHEMES.values(), ids=SCHEMES)
def test_products_match_the_dequantised_matrix(backend, depth, scheme):
    random = np.random.default_rng(depth)
    weights, values = zip(
        *(quantized(random, (width, depth), **scheme, backend=backend) for width in (33, 64, 7)), strict=True
    )
    x = exact_inputs(random, 70, depth, scheme.get("order"))
    expected = x.astype(np.float64) @ np.concatenate([value() for value in values]).T
    run = multiplier(backend, pack(backend, weights))
    for live in (0, 1, 2, 3, 13, 70):
        np.testing.assert_allclose(run(x, live), expected[:live], atol=1e-4)


@pytest.mark.parametrize("bits", [4, 6])
def test_codes_that_need_no_headroom_are_summed_exactly_at_their_largest(native, bits):
    matrix = Quantized(np.full((32, 8 * bits), 255, np.uint8), np.ones((32, 2), "f"), None, None, bits, 32, 64)
    got = multiplier(native, pack(native, [matrix]))(np.array([[127] * 64, [-127] * 64], "f"), 2)
    np.testing.assert_array_equal(got, np.outer([127, -127], [64 * (2 ** (bits - 1) - 1)] * 32))


@pytest.mark.parametrize("bits", [4, 8])
def test_rounded_inputs_stay_close_and_a_row_has_the_same_bits_in_any_batch(native, bits):
    random = np.random.default_rng(bits)
    (gate, gate_values), (up, up_values) = (quantized(random, (200, 330), bits, 64, zeros=bits == 4) for _ in "gu")
    packed = pack(native, [gate, up], GATED)
    x = random.normal(size=(40, 330)).astype("f")
    x[3] = 0
    x[5, 40] = np.nan
    x[6, 329] = np.inf
    x[7] *= 1000
    alone = multiplier(replace(native, threads=1), packed)
    expected = np.concatenate([alone(np.roll(x, -row, 0), 1) for row in range(40)])
    assert np.isfinite(expected).any(1).tolist() == [row not in (5, 6) for row in range(40)]
    gates = x[8:] @ gate_values().T
    exact = gates * expit(gates) * (x[8:] @ up_values().T)
    assert np.linalg.norm(expected[8:] - exact) < 0.015 * np.linalg.norm(exact)
    for threads in (2, 7):
        run = multiplier(replace(native, threads=threads), packed)
        for live in (*range(1, 15), 40):
            np.testing.assert_array_equal(run(x, live), expected[:live])


@pytest.mark.parametrize(("depth", "scheme"), SCHEMES.values(), ids=SCHEMES)
def test_packed_codes_unpack_and_embed_exactly(layout, depth, scheme, quick_compilation):
    """When it optimises for AVX2, the LLVM in JAX 0.12.1 aborts on the GPU's packing of bfloat16 scales."""
    matrix, values = quantized(np.random.default_rng(0), (70, depth), **scheme)
    packed = pack(layout, [matrix])
    ids = np.array([69, 0, 15, 16, 31, 32, 48], np.int32)
    back, rows = jax.jit(lambda packed: (layout.unpack(packed), layout.embed(jnp.asarray(ids), packed)))(packed)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), back.weights, (matrix,))
    np.testing.assert_array_equal(rows, values()[ids])


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_multiplied_exactly_and_a_row_has_the_same_bits_in_any_batch(native, name):
    """810 inputs are more than one chunk, and end in a short run, group and coarse group."""
    random = np.random.default_rng(0)
    weights, values = zip(*(encoded(random, (width, 810), name) for width in (33, 7)), strict=True)
    run = multiplier(native, pack(native, weights))
    x = exact_inputs(random, 40, 810)
    x[20:] = random.normal(size=(20, 810))
    x[39, 700] = np.nan
    expected = x.astype(np.float64) @ np.concatenate([value() for value in values]).T
    together = run(x, 40)
    np.testing.assert_allclose(together[:20], expected[:20], atol=1e-5)
    assert np.linalg.norm(together[20:39] - expected[20:39]) < 0.012 * np.linalg.norm(expected[20:39])
    assert np.isnan(together[39]).all()
    for live in range(1, 18):
        np.testing.assert_array_equal(run(x[20:][np.arange(40) % 20], live), together[20 : 20 + live])


@pytest.mark.parametrize("group", [16, 96])
@pytest.mark.parametrize(
    ("encoding", "bits"), [*(("integer", bits) for bits in (2, 3, 4, 5, 6, 8)), ("fp4", 4), ("iq4", 4)]
)
def test_no_pattern_of_extreme_codes_and_inputs_overflows_a_sum(native, encoding, bits, group):
    random = np.random.default_rng(0)
    table = np.array(TABLES.get(encoding, np.arange(2**bits) - 2 ** (bits - 1)))
    columns = np.arange(576)
    # Each mask picks the columns that some sum of the kernel could take together.
    masks = np.array([columns % 32 & chosen == 0 for chosen in range(32)])
    signs = np.concatenate([masks, ~masks])
    codes = np.where(signs, table.argmax(), table.argmin()).astype(np.uint8)
    scales = random.choice([1, 2], (64, 576 // group)).astype(np.float16)
    matrix = Quantized(pack_codes(codes, bits), scales, None, None, bits, group, 576, encoding)
    weights = table[codes] * scales.astype("f")[:, columns // group]
    uneven = masks * random.uniform(0.5, 1, (32, 16))[:, columns // 2 % 16]  # The sums of a run differ in their peaks.
    x = np.concatenate([masks, -1.0 * masks, 2.0 * masks - 1, uneven]).astype("f")
    run = multiplier(native, pack(native, [matrix]))
    together = run(x, len(x))
    assert (np.abs(together - x @ weights.T) <= 0.02 * np.abs(x) @ np.abs(weights).T).all()
    np.testing.assert_array_equal(run(x, 1), together[:1])


def test_every_fp8_weight_is_read_exactly_in_its_inputs_order(native):
    codes = np.arange(256, dtype=np.uint8).reshape(4, 64)
    codes[codes & 0x7F == 0x7F] = 0  # Loading refuses NaN.
    order = np.random.default_rng(0).permutation(64).astype(np.int32)
    matrix = Quantized(codes, np.ones((4, 4), "f"), None, order, 8, 16, 64, "fp8")
    got = multiplier(native, pack(native, [matrix]))(np.eye(64, dtype="f"), 64)
    np.testing.assert_array_equal(got[order].T, codes.view(jnp.float8_e4m3fn).astype("f"))


@pytest.mark.parametrize(
    "scales",
    [
        np.array([*range(0, 0x7C00, 61), *range(0x8000, 0xFC00, 61), 0x7E00], np.uint16).view(np.float16),
        np.setdiff1d(np.arange(256), [0x7F, 0xFF]).astype(np.uint8).view(jnp.float8_e4m3fn),
        np.array([*range(8, 248), 255], np.uint8).view(jnp.float8_e8m0fnu),
        np.arange(-128, 128).astype(np.int8),
    ],
    ids=lambda scales: scales.dtype.name,
)
def test_each_type_of_scale_is_read_exactly_even_if_subnormal_or_nan(native, scales):
    ones = np.full((len(scales), 16), 0x99, np.uint8)
    run = multiplier(native, pack(native, [Quantized(ones, scales[:, None], None, None, 4, 32, 32)]))
    for live in (1, 20):
        got = run(np.eye(32, dtype="f") * 127, live)
        np.testing.assert_array_equal(got[-1], scales.astype("f") * 127)


@pytest.mark.parametrize(
    "damage",
    [
        {"group": 16},
        {"coarse_group": 128},
        {"offsets": np.ones((8, 8), np.float16)},
        {"coarse_scales": np.ones((8, 1), np.int8), "coarse_offsets": np.ones((8, 1), np.int8)},
    ],
)
def test_scales_that_the_kernel_would_read_past_are_refused(native, damage):
    matrix, _ = encoded(np.random.default_rng(0), (8, 256), "Q4_K")
    with pytest.raises(ValueError, match="scales"):
        pack(native, [replace(matrix, **damage)])


@pytest.mark.parametrize("name", ["Q2_K", "Q5_1", "Q6_K", "MXFP4", "NVFP4", "FP8_BLOCK"])
@pytest.mark.parametrize("native", NATIVE[-1:], indirect=True)
def test_each_kind_of_array_unpacks_and_embeds_exactly(native, name):
    matrix, values = encoded(np.random.default_rng(0), (70, 300), name)
    ids = np.array([69, 0, 15, 16, 31, 32, 48], np.int32)
    read = jax.jit(lambda packed: (native.unpack(packed), native.embed(jnp.asarray(ids), packed)))
    back, rows = read(pack(native, [matrix]))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), back.weights, (matrix,))
    np.testing.assert_allclose(rows, values()[ids], atol=1e-7)


@pytest.mark.parametrize(("bits", "gain"), [(4, 0.92), (8, 0.85)])
def test_searched_scales_beat_plain_rounding(backend, bits, gain):
    weight = np.random.default_rng(0).standard_t(6, (1100, 1000)).astype(jnp.bfloat16)  # 1000 is no multiple of 32.
    weight[7] = 0
    error = np.asarray(jax.jit(dequantize)(quantize(weight, bits, backend))) - weight.astype("f")
    groups = np.pad(weight.astype("f"), [(0, 0), (0, 24)]).reshape(-1, 32)
    middle = 2 ** (bits - 1)
    groups = groups[groups.any(1)]
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -middle
    plain_error = np.clip(np.round(groups / scales), -middle, middle - 1) * scales - groups
    assert not error[7].any()
    assert (error**2).sum() < gain * (plain_error**2).sum()


def test_quantising_in_another_order_keeps_each_weight_with_its_input_and_hides_no_broken_one(backend):
    random = np.random.default_rng(0)
    weight = random.normal(size=(5, 40)).astype("f")
    weight[0, 5] = np.nan
    weight[1, 39] = np.inf
    back = np.asarray(jax.jit(dequantize)(quantize(weight, 8, backend, random.permutation(40).astype(np.int32))))
    assert not np.isfinite(back[:2]).all(1).any()
    np.testing.assert_allclose(back[2:], weight[2:], atol=0.02)


def test_xla_never_expands_a_whole_large_matrix():
    backend = XlaBackend()
    random = np.random.default_rng(0)
    matrix, values = quantized(random, (9001, 1024))
    x = exact_inputs(random, 3, 1024)
    arguments = x, pack(backend, [matrix]), np.int32(3)
    compiled = jax.jit(backend.linear).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < values().nbytes / 2
    np.testing.assert_allclose(compiled(*arguments)[0], x @ values().T, atol=1e-4)
