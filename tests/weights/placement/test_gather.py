"""Gathering a module from the devices undoes sharding and packing exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine.kernels.choose import choose_backend
from jax_engine.kernels.interface import Fusion
from jax_engine.model.layers import Linear
from jax_engine.weights.modules import with_values
from jax_engine.weights.placement.gather import gatherer
from jax_engine.weights.placement.place import placer
from tests.kernels.matrices import quantized
from tests.weights.placement.meshes import mesh_of

GATED = Fusion("silu", gated=True)
# A module's inputs, outputs, split and options; each matrix's quantisation; and whether experts stay whole.
CASES = {
    "a padded vocabulary": (72, [301], "vocabulary", {}, [None], False),
    "repeated heads": (64, [80, 40, 40], "outputs", {"bias": True, "head_sizes": [20] * 3}, [None] * 3, False),
    "a bias on the first device": (120, [72], "inputs", {"bias": True}, [None], False),
    "whole experts": (72, [20, 20], "outputs", {"experts": 4, "fusion": GATED}, [None] * 2, True),
    "divided experts": (40, [24], "inputs", {"experts": 3}, [None], False),
    "groups that the cuts fall inside": (384, [5], "inputs", {}, [{"group": 128, "zeros": True}], False),
    "padded columns": (152, [5], "inputs", {}, [{"group": 64, "zeros": True}], False),
    "matrices made alike": (
        64,
        [32, 16],
        "outputs",
        {"head_sizes": [8, 8]},
        [{"zeros": True}, {"scales": np.float32}],
        False,
    ),
    "a pack for each": (64, [32, 32], "outputs", {"bias": True, "fusion": GATED}, [{"bits": 8}, {"bits": 4}], False),
}


@pytest.mark.parametrize(("case", "backend"), [*((case, "cpu") for case in CASES), ("repeated heads", "xla")])
def test_gathering_gives_back_what_was_placed_on_four_devices(case, backend):
    inputs, outputs, split, options, quantizations, expert_parallel = CASES[case]
    unfilled = Linear(inputs, outputs, split, jnp.bfloat16, **options)
    random = np.random.default_rng(0)
    values = [
        quantized(random, parameter.shape, **quantization)[0]
        if quantization
        else random.normal(size=parameter.shape).astype(parameter.dtype)
        for parameter, quantization in zip(
            [*unfilled.weights, *unfilled.biases], quantizations + [None] * 3, strict=False
        )
    ]
    module = with_values(unfilled, values)
    backend = choose_backend(backend, jax.devices()[0])
    mesh = mesh_of(4)
    back = gatherer(backend, mesh)(placer(backend, mesh, expert_parallel)(module), unfilled)
    jax.tree.map(lambda got, placed: np.testing.assert_array_equal(np.asarray(got), placed, strict=True), back, module)
