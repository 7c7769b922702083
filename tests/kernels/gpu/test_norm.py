import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError

from jax_engine.kernels.gpu import norm
from jax_engine.kernels.interface import Normalization
from tests.kernels.cards import GPUS, INTERPRETED
from tests.kernels.matrices import pack, quantized

GPU = [*GPUS.values()][-1]  # The kernel is the same on every card.
RMS = Normalization(1e-5)
LAYER = Normalization(1e-5, centred=True, weight_offset=1, update_scale=0.25)

pytestmark = pytest.mark.usefixtures("quick_compilation")


def operands(rows, width, dtype):
    random = np.random.default_rng(width)
    inputs, update = random.normal(3, 1, (2, rows, width)).astype(dtype)
    return inputs, update, *random.normal(size=(2, width)).astype("f")


def normalize(inputs, update, weight, bias, kind, live):
    return jax.device_get(GPU.norm(inputs, update, weight, bias if kind.centred else None, kind, np.int32(live)))


@pytest.mark.parametrize(
    ("width", "kind", "updated"),
    [
        (4, RMS, True),
        (100, LAYER, True),
        (576, RMS, True),
        (768, LAYER, False),
        (960, RMS, False),
        (2880, LAYER, True),
        (4096, RMS, True),
        (5376, LAYER, True),
        (16384, RMS, True),
    ],
)
def test_the_norm_and_the_updated_inputs_are_float64s_rounded_once(width, kind, updated, dtype):
    inputs, update, weight, bias = operands(8, width, dtype)
    inputs[3:] = np.nan
    normed, total = normalize(inputs, update if updated else None, weight, bias, kind, live=3)
    expected_total = inputs[:3].astype("d") + updated * kind.update_scale * update[:3].astype("d")
    spread = expected_total - kind.centred * expected_total.mean(1, keepdims=True)
    unit = spread / np.sqrt(np.mean(spread**2, 1, keepdims=True) + kind.epsilon)
    expected = unit * (weight.astype("d") + kind.weight_offset) + kind.centred * bias
    rounding = float(jnp.finfo(dtype).eps) / 2
    assert normed.dtype == total.dtype == dtype
    np.testing.assert_allclose(total[:3].astype("d"), expected_total, rtol=rounding)
    np.testing.assert_allclose(normed[:3].astype("d"), expected, rtol=rounding, atol=5e-6)


def test_a_row_has_the_same_bits_in_any_place_and_bucket(dtype):
    inputs, update, weight, bias = operands(24, 2880, dtype)
    together = normalize(inputs, update, weight, bias, LAYER, live=24)
    alone = normalize(inputs[:-9:-1], update[:-9:-1], weight, bias, LAYER, live=1)
    assert [part[0].tobytes() for part in alone] == [part[-1].tobytes() for part in together]


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter's unwritten memory is NaN")
@pytest.mark.parametrize("live", [-1, 0, 5, 9])
def test_only_live_rows_are_written_and_no_live_count_is_an_index(live):
    for part in normalize(*operands(8, 64, "f"), RMS, live):
        np.testing.assert_array_equal(np.isfinite(part).all(1), np.arange(8) < live)


@pytest.mark.parametrize("width", [64, 576, 1024, 3072])
def test_a_norm_that_reorders_its_columns_for_quantised_weights_changes_no_bit(width):
    inputs, update, weight, _ = operands(8, width, jnp.bfloat16)
    random = np.random.default_rng(0)
    live = np.int32(3)
    packed = pack(GPU, [quantized(random, (64, width), order=random.permutation(width).astype(np.int32))[0]])
    (product,), total = jax.jit(GPU.norm_and_linear, static_argnums=4)(inputs, update, weight, None, RMS, packed, live)
    normed, expected_total = GPU.norm(inputs, update, weight, None, RMS, live)
    np.testing.assert_array_equal(product[:3], GPU.linear(normed, packed, live)[0][:3])
    np.testing.assert_array_equal(total[:3], expected_total[:3])
    assert np.isfinite(product[:3]).all()


@pytest.mark.parametrize("width", [576, 1536, 2048, 2880])
def test_a_norm_that_reorders_its_columns_lowers_to_one_kernel_at_any_width(width):
    """The interpreter ignores layouts, so only Mosaic can tell that a strip does not fit shared memory's tiling."""
    inputs, update, weight, _ = operands(8, width, jnp.bfloat16)
    order = np.arange(width, dtype=np.int32)
    traced = norm.normalize.trace(GPU.card, inputs, update, weight, None, RMS, np.int32(1), order)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 1


@pytest.mark.skipif(not INTERPRETED, reason="a bad index would ruin a GPU's context")
@pytest.mark.parametrize("planted", [-1, 512])
def test_a_planted_column_is_caught(planted):
    inputs, update, weight, _ = operands(8, 512, jnp.bfloat16)
    order = np.arange(512, dtype=np.int32)
    order[77] = planted
    with pytest.raises(JaxRuntimeError, match=f"index {planted} is outside"):
        jax.block_until_ready(norm.normalize(GPU.card, inputs, update, weight, None, RMS, np.int32(1), order))
