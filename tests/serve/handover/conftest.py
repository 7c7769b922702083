import copy

import jax
import numpy as np
import pytest

from tests.serve.handover.pair import LONG, SECRET
from tests.serve.rig import solo


@pytest.fixture
def worker(make_rig, loaded):
    """Makes a server with KV pools of its own, so a page that was not sent holds nothing of use."""

    def make(*peers, like=loaded, **settings):
        instance = copy.copy(like)
        runner = copy.copy(like.runner)
        pools = jax.tree.map(lambda pool: jax.device_put(np.ones(pool.shape, pool.dtype), pool.sharding), runner.pools)
        runner.pools = pools
        runner.carry = jax.device_put(np.array(runner.carry), runner.carry.sharding)
        instance.runners = [runner]
        addresses = tuple(getattr(peer, "address", peer) for peer in peers) or None
        defaults = {"kv_transfer_secret": SECRET, "kv_transfer_peers": addresses, "shutdown_timeout": 0}
        return make_rig(instance, **defaults | settings)

    return make


@pytest.fixture
def prefill(worker):
    return worker()


@pytest.fixture
def decode(worker, prefill):
    return worker(prefill, overlap=True)


@pytest.fixture(scope="session")
def right(tiny_llm):
    return solo(tiny_llm, LONG).outputs[0].token_ids
