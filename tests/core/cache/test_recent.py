from jax_engine.core.cache.recent import RecentValues


def test_it_drops_its_oldest_value_and_flushes_one_owner():
    cache = RecentValues(capacity=12)
    for key, owner in enumerate("aaab"):
        cache.get(0)
        cache.put(key, memoryview(b"four"), owner)
    cache.put(4, memoryview(bytes(13)), "b")
    assert [key for key in range(5) if cache.get(key)] == [0, 2, 3]
    cache.flush("a")
    assert [key for key in range(5) if cache.get(key)] == [3]
    cache.flush()
    assert cache.get(3) is None
