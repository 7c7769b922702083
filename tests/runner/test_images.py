"""One request, one answer, when the request has images."""

import pytest

from jax_engine import LLM
from tests import vision
from tests.answers import all_pages_are_back, answer, before_steps, seeded
from tests.compilation import no_compilation

CHATS = [vision.chat(key, lambda pixels: {"type": "image", "image": pixels}) for key in vision.PROMPTS]
CHATS += [[{"role": "user", "content": "No image here."}]]
PARAMS = seeded(logprobs=2, max_tokens=40)
LENGTH = 256


def ask(llm, chats):
    return llm.chat(chats, PARAMS, use_tqdm=False)


# Each has something of its own: RoPE on a grid beside a recurrent state, and crops that pass a window in all layers.
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3_short_window"])
@pytest.mark.usefixtures("quick_compilation")
def test_neighbours_chunks_cache_hits_and_preemption_change_no_bit(tmp_path, monkeypatch, name):
    folder = vision.write_model(tmp_path, name)
    settings = {"dtype": "bfloat16", "kernel_backend": "cpu", "max_model_len": LENGTH}
    with LLM(folder, enable_prefix_caching=False, max_num_seqs=1, max_num_batched_tokens=LENGTH, **settings) as llm:
        solo = [answer(*ask(llm, [chat])) for chat in CHATS]
    monkeypatch.setenv("JAX_ENGINE_CPU_THREADS", "3")
    with LLM(folder, kv_cache_tokens=LENGTH, max_num_seqs=4, max_num_batched_tokens=21, **settings) as llm:
        plans = before_steps(monkeypatch, llm, lambda _: None)
        assert list(map(answer, ask(llm, CHATS[:1]))) == solo[:1]
        with no_compilation():  # The other images have other sizes.
            crowded = ask(llm, [chat for chat in CHATS for _ in range(3)])
        assert list(map(answer, crowded)) == [each for each in solo for _ in range(3)]
        assert any(result.num_cached_tokens for result in crowded)
        assert any(len(plan.image_tokens) and len(plan.page_counts) > 1 for plan in plans)
        assert llm._instance.engine.loop.scheduler.preemptions > 0
        assert all_pages_are_back(llm)
