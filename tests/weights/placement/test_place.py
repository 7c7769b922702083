"""Sharding and packing: what each device gets, and which numbers of devices can divide a model."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.choose import choose_backend
from jax_engine.kernels.quantized import dequantize
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.layers import Linear
from jax_engine.runner.paged import PagedOperations
from jax_engine.weights.loading import load
from jax_engine.weights.modules import with_values
from jax_engine.weights.placement.mesh import AXIS, make_mesh
from jax_engine.weights.placement.place import bytes_per_device, placed_shapes, placer
from jax_engine.weights.quantization.quantize import Quantizer
from jax_engine.weights.quantization.recipe import Recipe
from jax_engine.weights.sources.dummy import DummyCheckpoint
from tests.kernels.matrices import quantized
from tests.oracle import cases
from tests.weights.placement.meshes import mesh_of

pytestmark = pytest.mark.usefixtures("quick_compilation")
MIXTURE = cases.TINY["qwen2_moe"] | {
    "num_hidden_layers": 1,
    "decoder_sparse_step": 1,
    "num_attention_heads": 4,
    "num_experts": 8,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 52,
}


def unfilled(config):
    return Decoder(read_architecture(config), jnp.bfloat16)


@pytest.mark.parametrize(("backend", "bits", "expert_parallel"), [("cpu", 4, False), ("xla", None, True)])
def test_placed_shapes_predict_what_loading_places(backend, bits, expert_parallel):
    model = unfilled(MIXTURE)
    backend = choose_backend(backend, jax.devices()[0])
    mesh = mesh_of(4)
    shapes = placed_shapes(model, backend, mesh, bits, expert_parallel)
    quantizer = Quantizer(bits, backend, mesh) if bits else None
    loaded = load(model, DummyCheckpoint(), placer(backend, mesh, expert_parallel), quantizer)
    assert jax.tree.structure(shapes) == jax.tree.structure(loaded)
    for predicted, array in zip(jax.tree.leaves(shapes), jax.tree.leaves(loaded), strict=True):
        assert (predicted.shape, predicted.dtype) == (array.shape, array.dtype)
        assert predicted.sharding.is_equivalent_to(array.sharding, array.ndim)
    assert bytes_per_device(shapes) == sum(array.addressable_shards[3].data.nbytes for array in jax.tree.leaves(loaded))


@pytest.mark.parametrize(
    ("expert_parallel", "up", "down"),
    [(False, (8, 2 * 96, 2048), (8, 2048, 96)), (True, (1, 1536, 2048), (1, 2048, 768))],
)
def test_each_of_eight_absent_devices_holds_only_its_shard(expert_parallel, up, down):
    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    config = MIXTURE | sizes | {"moe_intermediate_size": 768, "shared_expert_intermediate_size": 256}
    mesh = jax.sharding.AbstractMesh((8,), (AXIS,))
    backend = choose_backend("xla", jax.devices()[0])
    model = placed_shapes(unfilled(config), backend, mesh, 4, expert_parallel)
    attention, mlp = model.layers[0].attention, model.layers[0].mlp

    def shard(module):
        weights = module.packs[0].weights
        *outer, width = weights.codes.sharding.shard_shape(weights.codes.shape)
        assert weights.inputs == width * 8 // weights.bits, "the devices would exchange their inputs"
        return (*outer, weights.inputs)

    assert (shard(attention.query_key_value), shard(attention.output)) == (((4 + 1 + 1) * 128, 2048), (2048, 512))
    assert (shard(mlp.experts.up), shard(mlp.experts.down)) == (up, down)
    assert (shard(mlp.shared.down), shard(model.head)) == ((2048, 32), (38, 2048))


def test_no_device_is_sent_more_than_its_shard(monkeypatch):
    model = unfilled(MIXTURE)
    backend = choose_backend("cpu", jax.devices()[0])
    mesh = mesh_of(4)
    sent = []
    device_put = jax.device_put

    def recorded(tree, sharding):
        assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(tree))
        sent.extend(jax.tree.leaves(placed := device_put(tree, sharding)))
        return placed

    monkeypatch.setattr(jax, "device_put", recorded)
    load(model, DummyCheckpoint(), placer(backend, mesh), Quantizer(4, backend, mesh))
    large = [array for array in sent if array.size > 8 * 72]  # The router, the norms and the orders are copied whole.
    assert len(large) > 20
    for array in large:
        assert [shard.data.size for shard in array.addressable_shards] == [array.size // 4] * 4


QUANTIZATIONS = {
    "groups that the cuts fall inside": (384, {"group": 128, "zeros": True}),
    "one scale for a row": (256, {"bits": 8, "group": 256}),
    "a short last group, and shards that are not whole runs": (152, {"group": 64, "zeros": True}),
    "act-order, with fewer runs than devices": (96, {"bits": 8, "group": 64, "scales": np.float32, "order": True}),
}


@pytest.mark.parametrize("case", QUANTIZATIONS)
def test_a_quantised_matrix_divided_by_inputs_keeps_its_values(case):
    inputs, settings = QUANTIZATIONS[case]
    random = np.random.default_rng(0)
    order = random.permutation(inputs).astype(np.int32) if settings.get("order") else None
    matrix, values = quantized(random, (5, inputs), **settings | {"order": order})
    if inputs < matrix.columns:  # Padding holds its group's zero.
        matrix = replace(matrix, codes=matrix.codes.copy())
        matrix.codes[:, inputs // 2 :] = matrix.zeros[:, -1:] * 0x11
    module = with_values(Linear(inputs, [5], "inputs", jnp.float32), [matrix])
    backend = choose_backend("cpu", jax.devices()[0])
    rows = random.normal(size=(3, inputs)).astype(np.float32)

    def product_and_values(placed, rows):
        (product,) = PagedOperations(backend, None, None, jnp.int32(3), {}, []).linear(rows, placed)
        return product, dequantize(backend.unpack(placed.packs[0]).weights[0])[None]

    def on(devices):
        specs = {"in_specs": (P(AXIS), P(None, AXIS)), "out_specs": (P(), P(AXIS)), "check_vma": False}
        placed = placer(backend, mesh_of(devices))(module)
        return jax.device_get(jax.jit(jax.shard_map(product_and_values, mesh=mesh_of(devices), **specs))(placed, rows))

    product, shards = on(4)
    joined = shards.sum(0)[:, :inputs] if shards.shape[-1] >= inputs else np.concatenate(shards, axis=1)
    np.testing.assert_array_equal(joined, values())
    # The native kernels round the inputs a run at a time, so this also shows that the runs are the same.
    np.testing.assert_allclose(product, on(1)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "size", "expert_parallel", "message"),
    [
        ({}, 3, False, r"size 3 .* enable_expert_parallel=False; these do: \[1, 2, 4\]$"),
        ({"num_experts": 6}, 4, True, r"=True; these do: \[1, 2\]\. So would 4 with enable_expert_parallel=False"),
        ({"moe_intermediate_size": 38}, 4, False, r"\[1, 2\]\. So would 4 with enable_expert_parallel=True"),
        ({"shared_expert_intermediate_size": 50}, 4, True, r"these do: \[1, 2\]$"),
        ({"num_attention_heads": 12, "num_key_value_heads": 6}, 4, False, r"these do: \[1, 2\]$"),
        ({"num_attention_heads": 64, "shared_expert_intermediate_size": 64}, 64, False, "is 64, but JAX sees"),
    ],
)
def test_a_size_that_cannot_divide_the_model_is_refused_with_those_that_can(changes, size, expert_parallel, message):
    with pytest.raises(ValueError, match=message):
        make_mesh(read_architecture(MIXTURE | changes), size, expert_parallel)


@pytest.mark.parametrize("bits", [None, 4])
def test_dummy_rows_all_differ_and_keep_activations_near_unit_size(bits):
    module = Linear(128, [70, 70], "outputs", jnp.float32, experts=3)
    backend = choose_backend("cpu", jax.devices()[0])
    convert = Quantizer(bits, backend, mesh_of(1)).converter(Recipe(bits, None)) if bits else np.asarray
    weights = DummyCheckpoint().claim("up", module)[0](convert)
    rows = np.concatenate([jax.jit(jax.vmap(dequantize))(each) if bits else each for each in weights]).reshape(420, 128)
    np.testing.assert_allclose(rows @ rows.T, np.eye(420), atol=0.5)
