"""Pooling requests in the real loop, on a runner whose hidden states are a hash of each token's context."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.plan import PoolingResult
from jax_engine.core.request.pooling import Pooling
from tests.core.fake import PAGE, Rig, digest, numbers


def state(context):
    draw = random.Random(digest(context))
    return np.float32([draw.gauss(0, 1) * 10 ** draw.randint(-6, 6) for _ in range(3)])


def expected(prompt, pooling):
    states = [state(prompt[: end + 1]) for end in range(len(prompt))]
    kept = states[pooling.skipped :]
    mean = np.float32(sum(np.float64(kept)) / len(kept))
    return {"first": kept[0], "last": states[-1], "max": np.max(kept, 0), "mean": mean}[pooling.mode]


class PoolingRig(Rig):
    def __init__(self, is_bidirectional=False, **options):
        super().__init__(model={"pools": True, "is_bidirectional": is_bidirectional}, **options)
        self.loop._launch = self._launch
        self.wanted = {}

    def _launch(self, plan):
        step = self.runner(plan)
        tables = np.split(plan.pages, np.cumsum(plan.page_counts)[:-1])
        sequences = plan.starts.searchsorted(plan.rows.tokens, side="right") - 1
        ends = plan.positions[plan.rows.tokens] + 1
        contexts = [self.runner.pool[tables[index]].ravel()[:end] for index, end in zip(sequences, ends, strict=True)]
        hidden = np.float32([state(context.tolist()) for context in contexts]).reshape(-1, 3)
        return SimpleNamespace(sample=step.sample, read=lambda: PoolingResult(step.read().finite, hidden, 1.0))

    def pool(self, prompt, pooling, **options):
        id = next(self._ids)
        self.wanted[id] = expected(prompt, pooling)
        self.loop.add(id, self.validator.pooling_request(prompt, pooling, **options))
        return id

    def check(self, failed=()):
        self.finish()
        for id, wanted in self.wanted.items():
            (update,) = self.updates[id]
            assert update.finish_reason == ("error" if id in failed else "stop")
            assert id in failed or update.pooled.tolist() == wanted.tolist()


@pytest.mark.parametrize("seed", range(12))
def test_chunks_cache_hits_and_neighbours_change_no_bit(seed):
    draw = random.Random(seed)
    rig = PoolingRig(pages=draw.choice([6, 32]), budget=draw.choice([3, 7, 64]), overlap=seed % 2 == 0)
    for _ in range(30):
        prompt = numbers(draw.randrange(3), draw.randint(1, 6 * PAGE))
        pooling = Pooling(draw.choice(["first", "last", "mean", "max"]), draw.randrange(len(prompt)))
        rig.pool(prompt, pooling, tenant=draw.choice("ab"))
        rig.step(draw.randrange(3))
    rig.check()
    assert any(updates[0].cached_tokens for updates in rig.updates.values())


@pytest.mark.parametrize("overlap", [False, True])
def test_an_encoder_gets_whole_prompts_and_a_long_one_passes_a_flood_of_short_ones(overlap):
    rig = PoolingRig(is_bidirectional=True, length=16, budget=16, seqs=16, overlap=overlap)
    for index in range(200):
        rig.pool(numbers(index, 1 + index % 9), Pooling("mean"), tenant="flood")
    rig.step(2)
    longest = rig.pool(numbers(0, 16), Pooling("last"), tenant="other")
    rig.step(6)
    assert (longest, 0) in rig.ended
    rig.check()
    chunks = [chunk for plan in rig.runner.plans for chunk in np.split(plan.positions, plan.starts[1:-1])]
    assert len(chunks) == 201 and all(chunk[0] == 0 for chunk in chunks)


def test_a_state_that_is_not_finite_fails_only_its_own_request():
    rig = PoolingRig()
    ids = [rig.pool(numbers(start, 5), Pooling("mean")) for start in range(3)]
    rig.runner.spoil = "finite", 7
    rig.check(failed=[ids[1]])


def test_a_model_does_one_task():
    with pytest.raises(InvalidRequestError, match="does not generate"):
        PoolingRig().request([1])
    with pytest.raises(InvalidRequestError, match="runner set to pooling"):
        Rig().validator.pooling_request([1], Pooling("mean"))
