import jax
import numpy as np
import pytest

from jax_engine.api.instance import ModelInstance
from jax_engine.core.config import EngineConfig
from jax_engine.runner.page_copy import PageCopier


def test_copy_moves_every_devices_shard_of_just_these_pages_in_place(tiny_folder):
    sizes = {"max_model_len": 64, "kv_cache_tokens": 2**14}
    instance = ModelInstance(EngineConfig(tiny_folder, kernel_backend="xla", tensor_parallel_size=2, **sizes))
    instance.engine.close()
    runner = instance.runner
    random = np.random.default_rng(0)
    before = jax.tree.map(lambda pool: random.integers(2**15, size=pool.shape).astype(pool.dtype), runner.pools)
    runner.pools = jax.tree.map(lambda values, pool: jax.device_put(values.copy(), pool.sharding), before, runner.pools)
    copier = PageCopier(runner)
    sources = [5, 1024, 2]
    targets = [9, 3, 1]
    tokens = np.arange(48, dtype=np.int32).reshape(3, 16)
    copier.write(targets, tokens, copier.to_bytes(copier.read(sources), 3))
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(runner.pools), strict=True):
        expected, found = (np.array(pool).reshape(2, 1025, *pool.shape[1:]) for pool in (old, new))
        expected[:, targets] = tokens if old is before.tokens else expected[:, sources]
        np.testing.assert_array_equal(found[:, 1:], expected[:, 1:])
    for program in (copier.gather, copier.scatter):
        assert program.memory_analysis().temp_size_in_bytes < before.layers[0].nbytes / 8
    with pytest.raises(IndexError):
        copier.read([1025])
