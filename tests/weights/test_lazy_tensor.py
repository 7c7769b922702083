"""A host reads only its share of a checkpoint, and gets what cutting the whole would give."""

from functools import partial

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


def modules(path, unread):
    folder = ModelFolder(path)
    model = Decoder(read_architecture(folder.read_json("config.json")), jax.numpy.bfloat16)
    checkpoint = open_weights(folder, model, quantization=None, dummy=False).checkpoint
    checkpoint.leaves_unread = unread
    return [
        each for each in modules_of(load(model, checkpoint, lambda each: each)).values() if isinstance(each, Linear)
    ]


# Transposed and joined matrices; experts apart; experts stacked and joined; fewer KV heads than devices.
@pytest.mark.parametrize(
    ("name", "devices", "by_expert"),
    [("gpt2", 2, False), ("mixtral", 2, False), ("mixtral", 2, True), ("granitemoe", 2, False), ("llama", 4, False)],
)
def test_each_device_reads_just_its_share(tmp_path, monkeypatch, name, devices, by_expert):
    def counting(*region_of):
        def counted(read, region):
            sizes.append((part := read(region)).size)
            return part

        return LazyTensor(*region_of[:2], partial(counted, region_of[2]))

    monkeypatch.setattr(safetensors, "LazyTensor", counting)
    folder, sizes, compared = cases.write_tiny(tmp_path, name), [], 0
    mesh = Mesh(np.array(jax.devices()[:devices]), (AXIS,))
    for whole, unread in zip(modules(folder, False), modules(folder, True), strict=True):
        split = "experts" if by_expert and whole.experts else whole.split
        expected, lazy = (to_shards(each.matrices(), split, each.head_size, devices) for each in (whole, unread))
        specs = shard_specs(expected, split, whole.experts > 0).weights
        for array, matrix, spec in zip(expected.weights, lazy.weights, specs, strict=True):
            assert (matrix.shape, matrix.dtype, sum(sizes)) == (array.shape, array.dtype, 0)
            if any(axis and size % devices for axis, size in zip(spec, array.shape, strict=False)):
                continue  # The engine would refuse this mesh, but the model's other matrices can be compared.
            for share in NamedSharding(mesh, spec).devices_indices_map(array.shape).values():
                np.testing.assert_array_equal(np.asarray(matrix[share]), array[share])
                assert 0 < sum(sizes) <= array[share].size
                sizes.clear()
                compared += 1
    assert compared >= 10 * devices
