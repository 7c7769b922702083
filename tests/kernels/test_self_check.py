from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine.kernels.check.fallback import Fallback
from jax_engine.kernels.check.self_check import self_checked
from jax_engine.kernels.check.shapes import AttentionShape, KernelShapes, RouterShape
from jax_engine.kernels.check.trial import judge_matrix
from jax_engine.kernels.interface import Fusion, Matrices, Normalization
from jax_engine.kernels.xla.backend import XlaBackend
from tests.kernels.matrices import pack, quantized

pytestmark = pytest.mark.usefixtures("quick_compilation")
OPERATIONS = ("linear", "grouped_linear", "route_and_sort", "combine", "norm", "attend", "sample")
XLA = XlaBackend()


def shapes_for(backend):
    weights = jnp.asarray(np.random.default_rng(0).normal(size=(4, 2, 64, 64)) / 8, jnp.bfloat16)
    experts = jax.vmap(lambda pair: backend.pack(Matrices(tuple(pair), (), Fusion("silu", gated=True))))(weights)
    return KernelShapes(
        dense=(jax.tree.map(lambda array: array[0], experts),),
        experts=(experts,),
        routers=(RouterShape(4, 4, 2, True),),
        attention=(AttentionShape(4, 2, 64, 20, 0.125, True),),
        width=64,
        norm=Normalization(1e-6),
        page_size=16,
        dtype=jnp.bfloat16,
        vocabulary=600,
        top_count=3,
        processed_logprobs=True,
        step_tokens=8,
    )


@pytest.fixture(scope="module")
def shapes():
    return shapes_for(XLA)


def check(backend, shapes, strict=False):
    return self_checked(backend, shapes, jax.devices()[0], strict)


def planted(**operations):
    """The XLA back end with these operations replaced. If `attend` is one, the pool's shape differs too."""
    if "attend" in operations:
        operations["pool_shape"] = lambda self, pages, *rest: XLA.pool_shape(pages + 1, *rest)
    members = operations | {"name": "planted", "describe": lambda self: "planted"}
    return dataclass(frozen=True)(type("Planted", (XlaBackend,), members))()


def one_output_is_lost(self, inputs, packed, live):
    return tuple(part.at[:, -1].set(0) for part in XLA.linear(inputs, packed, live))


def the_last_expert_is_the_first(self, inputs, experts, dispatch):
    return XLA.grouped_linear(
        inputs, replace(experts, weights=experts.weights.at[-1].set(experts.weights[0])), dispatch
    )


def the_order_is_reversed(self, *arguments):
    routing = XLA.route_and_sort(*arguments)
    return routing._replace(dispatch=routing.dispatch._replace(rows=routing.dispatch.rows[::-1]))


def the_last_choice_is_lost(self, outputs, weights, served, live):
    return XLA.combine(outputs, weights.at[:, -1].set(0), served, live)


def the_update_is_lost(self, inputs, update, *arguments, **settings):
    return XLA.norm(inputs, None, *arguments, **settings)


def the_window_is_one_too_long(self, *arguments, scale, window, sinks):
    return XLA.attend(*arguments, scale, window + 1, sinks)


def min_p_is_ignored(self, logits, options, *arguments, **settings):
    return XLA.sample(logits, options._replace(min_p=0 * options.min_p), *arguments, **settings)


def with_nan(operation):
    def spoil(array):
        return array.at[0].set(jnp.nan) if array.dtype == jnp.float32 else array

    def run(self, *arguments, **settings):
        results = getattr(XLA, operation)(*arguments, **settings)
        return (
            results._replace(logprobs=results.logprobs * jnp.nan)
            if operation == "sample"
            else jax.tree.map(spoil, results)
        )

    return run


def overflow(self, *arguments, **settings):
    raise RuntimeError("out of shared memory")


WRONG = (
    one_output_is_lost,
    the_last_expert_is_the_first,
    the_order_is_reversed,
    the_last_choice_is_lost,
    the_update_is_lost,
    the_window_is_one_too_long,
    min_p_is_ignored,
)


def test_the_gpu_kernels_pass(gpu):
    assert check(gpu, shapes_for(gpu), strict=True) is gpu


def test_xla_multiplies_weights_that_the_failed_kernels_packed(layout):
    random = np.random.default_rng(0)
    matrix, values = quantized(random, (40, 64))
    inputs = random.normal(size=(8, 64)).astype("f")
    (product,) = jax.jit(Fallback(layout, ("linear",)).linear)(inputs, pack(layout, [matrix]), np.int32(8))
    np.testing.assert_allclose(product, inputs @ values().T, atol=1e-4)


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        (WRONG, "XLA's, whose length"),
        ([*map(with_nan, OPERATIONS)], "not finite"),
        ([overflow] * len(OPERATIONS), "shared memory"),
    ],
    ids=["wrong", "nan", "raises"],
)
def test_each_faulty_kernel_is_replaced_with_a_warning(shapes, faults, cause, caplog):
    backend = check(planted(**dict(zip(OPERATIONS, faults, strict=True))), shapes)
    assert f"planted, but xla for {', '.join(OPERATIONS)}," in backend.describe()
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert all(f"kernel for {name} failed" in warning for name, warning in zip(OPERATIONS, warnings, strict=True))
    assert cause in warnings[0]
    assert backend.pool_shape(5, 2, 4, 16, jnp.float32) == XLA.pool_shape(5, 2, 4, 16, jnp.float32)


def test_only_the_faulty_kernel_is_replaced(shapes):
    kernels = planted(linear=overflow, attend=lambda self, *arguments, **settings: XLA.attend(*arguments, **settings))
    backend = check(kernels, shapes)
    assert (backend.name, backend.describe()) == ("planted", "planted, but xla for linear, which failed the self-check")
    assert backend.pool_shape(5, 2, 4, 16, jnp.float32).shape[0] == 6
    arguments = jnp.ones((8, 64)), shapes.dense[0], jnp.int32(8)
    np.testing.assert_array_equal(jax.jit(backend.linear)(*arguments), jax.jit(XLA.linear)(*arguments))


def test_a_kernel_that_ignores_horizons_fails_only_for_a_model_that_has_them(shapes):
    def causal(self, *arguments, **settings):
        return XLA.attend(*arguments[:-1], arguments[-1]._replace(horizons=None), **settings)

    kernels = planted(attend=causal)
    assert check(kernels, shapes) is kernels
    with_images = replace(shapes, attention=(replace(shapes.attention[0], has_horizons=True),))
    assert "xla for attend" in check(kernels, with_images).describe()


def test_a_named_back_end_raises_with_the_operation_and_the_cause(shapes):
    with pytest.raises(ValueError, match=r"grouped_linear failed .* bfloat16 weights .* out of shared memory"):
        check(planted(grouped_linear=overflow), shapes, strict=True)


def test_rounding_passes_and_a_lost_channel_fails_even_beside_huge_channels():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(64, 256))
    weights = random.normal(size=(256, 2048))
    weights[:, :4] *= 1000
    rounded = np.matmul(*(part.astype(jnp.bfloat16).astype(np.float32) for part in (inputs, weights)))
    assert judge_matrix(rounded, inputs @ weights) is None
    rounded[:, 77] = 0
    assert judge_matrix(rounded, inputs @ weights).startswith("column 77")
