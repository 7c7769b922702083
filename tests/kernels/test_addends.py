import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jax_engine.kernels.interface import Addends, Fusion
from tests.kernels.matrices import GATED, encoded, exact_inputs, pack, plain

ROWS, LIVE, DEPTH, SLOTS = 40, np.int32(37), 96, 3
CHOICES = (np.arange(ROWS) * 5 % (SLOTS + 1)).astype(np.int32)  # A quarter of the rows have no adapter.
HAS_ADDEND = CHOICES < SLOTS


def random_addends(backend, random, widths, rank, dtype):
    """Also returns what they add to each matrix. The narrow rows begin with those of a matrix in another pack."""
    narrow = random.normal(size=(ROWS, 1 + len(widths), rank)).astype(jnp.bfloat16).astype("f")
    stacks = [plain(random, (SLOTS, width, rank), dtype)[0] for width in widths]
    added = [
        np.einsum("rok,rk->ro", stack.astype("d")[CHOICES % SLOTS], narrow[:, index]) * HAS_ADDEND[:, None]
        for index, stack in enumerate(stacks, 1)
    ]
    narrow[~HAS_ADDEND] = narrow[:, 0] = np.nan
    dispatch, _ = jax.jit(backend.sort_by_expert, static_argnums=1)(CHOICES[:, None], SLOTS, LIVE)
    packed = tuple(pack(backend, [stack], stacked=True) for stack in stacks)
    return Addends(jnp.asarray(narrow.reshape(ROWS, -1)), 1, packed, jnp.asarray(CHOICES), dispatch), added


@pytest.mark.parametrize(
    ("widths", "fusion", "rank", "dtype"),
    [([33, 300, 7], Fusion(), 5, jnp.float32), ([141, 141], GATED, 20, jnp.bfloat16)],
)
def test_addends_come_before_the_fusion_and_only_in_their_rows(backend, widths, fusion, rank, dtype):
    random = np.random.default_rng(0)
    inputs = exact_inputs(random, ROWS, DEPTH)
    weights = [plain(random, (width, DEPTH), dtype)[0] for width in widths]
    addends, added = random_addends(backend, random, widths, rank, dtype)
    expected = [inputs @ weight.astype("d").T + addend for weight, addend in zip(weights, added, strict=True)]
    if fusion.gated:
        expected = [expected[0] * expit(expected[0]) * expected[1]]
    packed = pack(backend, weights, fusion)
    outputs = jax.jit(lambda inputs: backend.adapted_linear(inputs, packed, jnp.int32(LIVE), addends))(inputs)
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(np.asarray(got)[:LIVE], want[:LIVE], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("storage", ["bfloat16", "Q4_K", "FP8"])
def test_a_row_without_an_addend_has_the_bits_of_the_linear(native, storage):
    random = np.random.default_rng(0)
    is_plain = storage == "bfloat16"
    draw = plain if is_plain else encoded
    weights = [draw(random, (41, DEPTH), jnp.bfloat16 if is_plain else storage)[0] for _ in "gu"]
    packed = pack(native, weights, GATED, biases=random.normal(size=(2, 41)).astype("f"))
    addends, _ = random_addends(native, random, [41, 41], 16, jnp.bfloat16)

    @jax.jit
    def both_ways(inputs, live):
        return native.adapted_linear(inputs, packed, live, addends)[0], native.linear(inputs, packed, live)[0]

    adapted, alone = map(np.asarray, both_ways(random.normal(size=(ROWS, DEPTH)).astype("f"), LIVE))
    assert np.isfinite(adapted[:LIVE]).all()
    np.testing.assert_equal((adapted == alone).all(1)[:LIVE], ~HAS_ADDEND[:LIVE])
