import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, ndtr

from jax_engine.kernels.interface import Fusion
from tests.kernels.experts import grouped
from tests.kernels.matrices import EVERY_ROUNDING, exact_inputs, pack, plain, quantized


def clamped_swiglu(gate, up):
    gate = np.minimum(gate, 1.5)
    return (np.clip(up, -1.5, 1.5) + 1) * gate * expit(1.702 * gate)


FORMULAS = {
    Fusion("relu_squared"): lambda x: np.maximum(x, 0) ** 2,
    Fusion("soft_cap", limit=2.5): lambda x: 2.5 * np.tanh(x / 2.5),
    Fusion("clamped_swiglu", gated=True, limit=1.5): clamped_swiglu,
    Fusion("gelu"): lambda x: x * ndtr(x),
}


@pytest.mark.parametrize("fusion", FORMULAS, ids=lambda fusion: fusion.activation)
def test_an_activation_matches_its_formula_and_passes_on_a_nan(backend, fusion):
    random = np.random.default_rng(0)
    weights = [plain(random, (40, 64), jnp.bfloat16)[0] for _ in range(1 + fusion.gated)]
    x = exact_inputs(random, 8, 64)
    x[1] *= 1024
    x[2, 5] = np.nan
    (got,) = jax.jit(backend.linear, compiler_options=EVERY_ROUNDING)(x, pack(backend, weights, fusion), np.int32(8))
    expected = FORMULAS[fusion](*(x @ weight.astype(np.float64).T for weight in weights))
    np.testing.assert_allclose(got, expected, atol=3e-5, rtol=1e-5)


def test_the_native_gelu_is_exact_but_for_rounding(native):
    x = np.concatenate([np.linspace(-20, 20, 4090), [-1e30, -1e-20, 0, 1e-20, 1e4, 1e30]]).astype("f").reshape(-1, 32)
    (got,) = jax.jit(native.linear)(x, pack(native, [np.eye(32, dtype="f")], Fusion("gelu")), np.int32(len(x)))
    errors = np.abs(got - x * ndtr(x.astype(np.float64)))
    assert (errors <= 2e-7 * np.where(x < -16, 0, np.abs(x))).all()


@pytest.mark.parametrize(
    "fusion", [fusion for fusion in FORMULAS if fusion.activation not in ("soft_cap", "gelu")], ids=["relu", "glu"]
)
def test_quantised_experts_add_their_own_biases_before_the_activation(backend, fusion):
    random = np.random.default_rng(0)
    matrices = [quantized(random, (3, 40, 64), backend=backend) for _ in range(1 + fusion.gated)]
    biases = random.normal(size=(len(matrices), 3, 40)).astype("f")
    packed = pack(backend, [weight for weight, _ in matrices], fusion, stacked=True, biases=biases)
    x = exact_inputs(random, 8, 64)
    choices = random.integers(0, 3, (8, 2), np.int32)
    got, _ = jax.device_get(grouped(backend, 3)(x, packed, choices, np.int32(8)))
    for (token, choice), expert in np.ndenumerate(choices):
        products = [
            values(expert).astype(np.float64) @ x[token] + bias[expert]
            for (_, values), bias in zip(matrices, biases, strict=True)
        ]
        np.testing.assert_allclose(got[token, choice], FORMULAS[fusion](*products), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"activation": "soft_cap"}, "positive limit"), ({"activation": "clamped_swiglu", "limit": 7}, "must be gated")],
)
def test_an_activation_without_its_settings_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Fusion(**fields)
