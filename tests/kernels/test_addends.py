from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jax_engine.kernels.interface import Activation, Fusion
from tests.kernels.matrices import GATED, encoded, pack, plain

HAS_ADDEND = np.arange(40) % 3 > 0
FUSIONS = [
    Fusion(activation, gated, 1.5)
    for activation in get_args(Activation)
    for gated in (False, True)
    if gated or activation != "clamped_swiglu"
]


@pytest.mark.parametrize(("widths", "fusion"), [([33, 300, 7], Fusion()), ([141, 141], GATED)])
def test_addends_come_before_the_fusion_and_only_in_their_rows(backend, widths, fusion):
    random = np.random.default_rng(0)
    products, addends = (tuple(random.normal(size=(40, width)).astype("f") for width in widths) for _ in "pa")
    expected = [
        product + HAS_ADDEND[:, None] * addend.astype("d") for product, addend in zip(products, addends, strict=True)
    ]
    if fusion.gated:
        expected = [expected[0] * expit(expected[0]) * expected[1]]
    for addend in addends:
        addend[~HAS_ADDEND] = np.nan
    outputs = jax.jit(backend.add_and_fuse, static_argnums=3)(products, addends, HAS_ADDEND, fusion, np.int32(37))
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(np.asarray(got)[:37], want[:37], atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "Q8_0", "Q4_K", "FP8"])
def test_a_row_without_an_addend_has_the_bits_of_the_fused_linear(native, storage):
    random = np.random.default_rng(0)
    is_plain = "float" in storage
    draw = plain if is_plain else encoded
    weights = [draw(random, (41, 96), jnp.dtype(storage) if is_plain else storage)[0] for _ in "gu"]
    biases = random.normal(size=(2, 41)).astype("f")
    fusions = FUSIONS if storage == "bfloat16" else [GATED]

    @jax.jit
    def both_ways(x, live):
        products = native.linear(x, pack(native, weights, biases=biases), live)
        addends = tuple(product * np.nan for product in products)
        apart = [native.add_and_fuse(products, addends, np.zeros(40, bool), fusion, live) for fusion in fusions]
        return apart, [native.linear(x, pack(native, weights, fusion, biases=biases), live) for fusion in fusions]

    apart, fused = both_ways(random.normal(size=(40, 96)).astype("f"), np.int32(40))
    assert np.hstack(jax.tree.leaves(apart)).tobytes() == np.hstack(jax.tree.leaves(fused)).tobytes()
