"""One request, one answer: nothing else in the engine changes a request's bits on the native kernels."""

from dataclasses import replace

import pytest

from jax_engine import LLM
from tests.answers import all_pages_are_back, answer, complete
from tests.runner.varied_requests import BASE, PARAMS, PROMPTS


@pytest.fixture(scope="module", params=["bfloat16", "float32"])
def start(request, tiny_folder):
    return lambda **settings: LLM(tiny_folder, dtype=request.param, kernel_backend="cpu", max_model_len=352, **settings)


@pytest.fixture(scope="module")
def solo(start):
    with start(enable_prefix_caching=False, max_num_seqs=1) as llm:
        return [answer(complete(llm, [prompt], params)[0]) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


def test_neighbours_and_cache_hits_change_no_bit(start, solo):
    with start() as llm:
        assert list(map(answer, complete(llm, PROMPTS, PARAMS))) == solo
        again = complete(llm, PROMPTS[::-1], PARAMS[::-1])[::-1]
    assert [result.num_cached_tokens for result in again] == [0, 0, 48, 16, 96, 32]
    assert list(map(answer, again)) == solo


def test_chunks_threads_and_page_size_change_no_bit(start, solo, monkeypatch):
    monkeypatch.setenv("JAX_ENGINE_CPU_THREADS", "5")
    with start(max_num_batched_tokens=23, block_size=32) as llm:
        assert list(map(answer, complete(llm, PROMPTS, PARAMS))) == solo


@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_and_overlapped_steps_change_no_bit(start, solo, monkeypatch, overlap):
    monkeypatch.setenv("JAX_ENGINE_CPU_THREADS", "1")
    with start(kv_cache_tokens=352, async_scheduling=overlap) as llm:
        assert list(map(answer, complete(llm, PROMPTS, PARAMS))) == solo
        assert llm._instance.engine.loop.scheduler.preemptions > 0
        assert all_pages_are_back(llm)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_request_does_not_inherit_the_mask_of_the_one_that_it_replaces(tiny_folder, backend):
    """All steps fall in the smallest bucket, within which the XLA back end gives the same bits too."""
    prompts = [[1, 2], [3, 4], [5, 6]]
    params = [replace(BASE, allowed_token_ids=[1, 2], max_tokens=3), replace(BASE, allowed_token_ids=[8, 9]), BASE]
    with LLM(tiny_folder, kernel_backend=backend, max_num_seqs=2, max_model_len=64) as llm:
        together = complete(llm, prompts, params)
        alone = [complete(llm, [prompt], options)[0] for prompt, options in zip(prompts, params, strict=True)]
    assert list(map(answer, together)) == list(map(answer, alone))
    first, second, third = (set(result.outputs[0].token_ids) for result in together)
    assert first <= {1, 2} and second == {8, 9} and len(third) > 10


def test_every_bit_of_the_seed_counts(tiny_llm):
    results = complete(tiny_llm, [[1]] * 3, [replace(BASE, seed=seed) for seed in (5, 5 + 2**32, 5 - 2**63)])
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 3
