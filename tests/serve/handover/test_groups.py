"""A handover brings a window model's last window and a recurrent model's snapshot, besides the full pages."""

import grpc
import pytest

from jax_engine.core.config import EngineConfig
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.generated import handover_pb2 as pb
from jax_engine.serve.generated.handover_pb2_grpc import HandoverStub
from jax_engine.serve.server import load_instance
from tests.oracle import cases
from tests.serve.handover.pair import LONG, PAGE, SECRET, ask, fallbacks, hold, metrics, resume, wait_until_free
from tests.serve.http.web import GENERATE, body_for
from tests.serve.rig import PATIENCE

PROMPT = LONG[:100]
PULLED = len(PROMPT) // PAGE * PAGE
# Mistral has only window layers, so its full pages hold nothing but tokens.
GROUPS = {"gemma3_text": "window", "mistral": "window", "qwen3_next": "recurrent"}


@pytest.fixture(scope="module", params=GROUPS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def loaded(name, tmp_path_factory):
    folder = cases.write_tiny(tmp_path_factory.mktemp(name), name)
    sizes = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 23, "kv_cache_tokens": 512}
    instance = load_instance(EngineConfig(folder, dtype="float32", kernel_backend="cpu", **sizes), ServerConfig())
    instance.engine.close()  # Each worker has its own.
    return instance


def test_decode_worker_resumes_at_the_prompts_last_page_with_one_workers_bits(name, prefill, decode):
    assert [group.name for group in decode.loop.cache.groups] == ["full", GROUPS[name]]
    positions = []
    decode.after_step = lambda plan, result: positions.extend(plan.positions.tolist()) or result
    params = {"logprobs": 1, "repetition_penalty": 1.8, "n": 2}
    handed = {"kv_transfer_params": hold(prefill, prompt=PROMPT, **params)}
    split = ask(decode, GENERATE, body_for(GENERATE, PROMPT, handed, **params))
    alone = ask(prefill, GENERATE, body_for(GENERATE, PROMPT, **params))
    assert split["choices"] == alone["choices"]
    assert min(positions) == PULLED and fallbacks(decode) == {}
    assert [sample.value for sample in metrics(decode, "pulled_tokens_total")] == [PULLED]
    wait_until_free(decode)


def test_prompt_whose_window_or_snapshot_was_evicted_is_computed_again_and_no_full_page_is_sent(prefill, decode):
    right, _ = resume(prefill, None, PROMPT)
    transfer = hold(prefill, prompt=PROMPT)
    pool = prefill.loop.cache.groups[1].pool
    prefill.wait_until_empty()
    prefill.instance.engine.call(lambda: pool.release([pool.take() for _ in range(pool.size)])).result(PATIENCE)
    assert resume(decode, transfer, PROMPT) == (right, 0)
    assert fallbacks(decode) == {"evicted": 1}
    assert not any(sample.value for sample in metrics(decode, "pulled_tokens_total"))
    wait_until_free(decode)


def test_pull_from_a_group_that_the_model_lacks_is_refused(prefill):
    handle = hold(prefill, prompt=PROMPT)["remote_request_id"]
    holds = prefill.server.service.handover.holds
    held = holds._find("", handle)
    request = pb.PullRequest(handle=handle, prompt_hash=held.prompts[0].hash, model=held.model, group="other")
    metadata = [("authorization", f"Bearer {SECRET}")]
    with pytest.raises(grpc.RpcError) as caught:
        list(HandoverStub(prefill.channel).Pull(request, metadata=metadata, timeout=PATIENCE))
    assert caught.value.code() == grpc.StatusCode.FAILED_PRECONDITION and "cache group" in caught.value.details()
