"""Every variant of the quantised type keeps its values and its bits through sharding, packing, gathering and saving."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.choose import choose_backend
from jax_engine.kernels.tpu import linear as tpu
from jax_engine.model.layers import Linear
from jax_engine.runner.paged import PagedOperations
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import weight_bytes
from jax_engine.weights.modules import with_values
from jax_engine.weights.placement.gather import gatherer
from jax_engine.weights.placement.mesh import AXIS
from jax_engine.weights.placement.place import placer
from jax_engine.weights.sources.saved import SavedCheckpoint, write_weights
from jax_engine.weights.sources.saved_matrix import format_version
from tests.kernels.matrices import FORMATS, encoded, pack, quantized
from tests.weights.placement.meshes import mesh_of

XLA = choose_backend("xla", jax.devices()[0])


def assert_same_bits(got, expected):
    def compare(got, expected):
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(np.array(got).view(np.uint8), expected.view(np.uint8), strict=True)

    jax.tree.map(compare, got, expected)


def placed_and_gathered(unfilled, matrices):
    module = with_values(unfilled, matrices)
    placed = placer(XLA, mesh_of(4))(module)
    assert_same_bits(gatherer(XLA, mesh_of(4))(placed, unfilled), module)
    return placed


def run(operation, placed, inputs, in_spec, out_spec):
    def on_each_device(placed, inputs):
        return getattr(PagedOperations(XLA, None, None, jnp.int32(len(inputs)), {}, []), operation)(inputs, placed)

    specs = {"in_specs": (P(AXIS), in_spec), "out_specs": out_spec, "check_vma": False}
    return jax.jit(jax.shard_map(on_each_device, mesh=mesh_of(4), **specs))(placed, inputs)


# A quarter of 768 cuts the coarse groups and the blocks. A quarter of 160 or 176 is no whole run, and so is padded.
@pytest.mark.parametrize(
    ("name", "inputs"),
    [("Q4_K", 768), ("Q3_K", 160), ("Q5_1", 160), ("IQ4_XS", 160), ("MXFP4", 160), ("NVFP4", 176), ("FP8_BLOCK", 768)],
)
def test_a_matrix_divided_by_its_inputs_gives_the_same_product(name, inputs):
    random = np.random.default_rng(0)
    matrix, values = encoded(random, (5, inputs), name)
    placed = placed_and_gathered(Linear(inputs, [5], "inputs", jnp.float32), [matrix])
    rows = random.normal(size=(3, inputs)).astype("f")
    np.testing.assert_allclose(run("linear", placed, rows, P(None, AXIS), P())[0], rows @ values().T, atol=1e-5)


def test_matrices_of_different_types_keep_their_sizes_and_share_a_pack_where_they_can():
    random = np.random.default_rng(0)
    matrices, values = zip(*(encoded(random, (8, 256), name) for name in ("Q4_K", "Q4_K", "Q6_K", "Q4_0")), strict=True)
    placed = placed_and_gathered(Linear(256, [8] * 4, "outputs", jnp.float32), matrices)
    assert [len(packed.outputs) for packed in placed.packs] == [2, 1, 1]
    assert weight_bytes(placed) == weight_bytes(matrices)
    rows = random.normal(size=(3, 256)).astype("f")
    for product, expected in zip(run("linear", placed, rows, P(), P(None, AXIS)), values, strict=True):
        np.testing.assert_allclose(product, rows @ expected().T, atol=1e-5)


@pytest.mark.parametrize("name", ["Q2_K", "MXFP4"])
def test_a_padded_vocabulary_gives_its_rows(name):
    matrix, values = encoded(np.random.default_rng(0), (9, 64), name)
    placed = placed_and_gathered(Linear(64, [9], "vocabulary", jnp.float32), [matrix])
    assert np.isfinite(np.asarray(placed.packs[0].weights.scales, "f")).all()
    np.testing.assert_allclose(run("embed", placed, np.arange(9), P(), P()), values(), atol=1e-7)


def test_the_tpu_multiplies_the_weights_rounded_to_bfloat16():
    matrix, values = encoded(np.random.default_rng(0), (5, 64), "NVFP4")
    (product,) = jax.jit(tpu.multiply)(np.eye(64, dtype="f"), pack(XLA, [matrix]))
    np.testing.assert_allclose(product.T, values(), rtol=2**-8)


def test_every_format_is_saved_with_its_bits_and_only_the_new_ones_need_version_2(tmp_path):
    random = np.random.default_rng(0)
    matrices = [encoded(random, (2, 3, 288), name)[0] for name in FORMATS]
    unfilled = Linear(288, [3] * len(matrices), "outputs", jnp.float32, experts=2)
    write_weights(tmp_path, [("up", with_values(unfilled, matrices))], "gguf")
    saved = SavedCheckpoint(ModelFolder(tmp_path))
    read_weights, _ = saved.claim("up", unfilled)
    saved.finish()
    assert_same_bits(read_weights(None), matrices)
    assert {format_version([matrix]) for matrix in matrices} == {2}
    assert format_version([quantized(random, (3, 64), zeros=True)[0]]) == 1
