"""A host reads only its shard of a checkpoint, and gets what cutting the whole would give."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.layers import Linear
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.lazy_tensor import LazyTensor
from jax_engine.weights.loading import load
from jax_engine.weights.modules import modules_of
from jax_engine.weights.placement.mesh import AXIS
from jax_engine.weights.placement.place import shard_specs
from jax_engine.weights.placement.shards import to_shards
from jax_engine.weights.sources import safetensors
from jax_engine.weights.sources.choose import open_weights
from tests.oracle import cases


def linear_modules(path, lazily):
    folder = ModelFolder(path)
    model = Decoder(read_architecture(folder.read_json("config.json")), jax.numpy.bfloat16)
    checkpoint = open_weights(folder, model, quantization=None, dummy=False).checkpoint
    checkpoint.reads_lazily = lazily
    loaded = load(model, checkpoint, lambda module: module)
    return [module for module in modules_of(loaded).values() if isinstance(module, Linear)]


# Transposed and joined matrices; experts apart; experts stacked and joined; fewer KV heads than devices.
@pytest.mark.parametrize(
    ("name", "devices", "by_expert"),
    [("gpt2", 2, False), ("mixtral", 2, False), ("mixtral", 2, True), ("granitemoe", 2, False), ("llama", 4, False)],
)
def test_each_device_reads_just_its_shard(tmp_path, monkeypatch, name, devices, by_expert):
    sizes = []  # of each read since it was last cleared

    def counting(shape, dtype, read):
        def counted(region):
            sizes.append((part := read(region)).size)
            return part

        return LazyTensor(shape, dtype, counted)

    monkeypatch.setattr(safetensors, "LazyTensor", counting)
    folder = cases.write_tiny(tmp_path, name)
    compared = 0
    mesh = Mesh(np.array(jax.devices()[:devices]), (AXIS,))
    for whole, on_disk in zip(linear_modules(folder, False), linear_modules(folder, True), strict=True):
        split = "experts" if by_expert and whole.experts else whole.split
        expected = to_shards(whole.matrices(), split, whole.head_sizes, devices)
        lazy = to_shards(on_disk.matrices(), split, on_disk.head_sizes, devices)
        specs = shard_specs(expected, split, whole.experts > 0).weights
        for array, matrix, spec in zip(expected.weights, lazy.weights, specs, strict=True):
            assert (matrix.shape, matrix.dtype, sum(sizes)) == (array.shape, array.dtype, 0)
            if any(axis and size % devices for axis, size in zip(spec, array.shape, strict=False)):
                continue  # The engine would refuse this mesh, but the model's other matrices can be compared.
            for shard in NamedSharding(mesh, spec).devices_indices_map(array.shape).values():
                np.testing.assert_array_equal(np.asarray(matrix[shard]), array[shard])
                assert 0 < sum(sizes) <= array[shard].size
                sizes.clear()
                compared += 1
    assert compared >= 10 * devices
