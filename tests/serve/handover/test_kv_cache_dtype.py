"""A handover between workers whose caches have 8 bits."""

import pytest

from jax_engine.core.config import EngineConfig
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.generated import vllm_engine_pb2 as pb
from jax_engine.serve.generated.vllm_engine_pb2_grpc import VllmEngineStub
from jax_engine.serve.server import load_instance
from tests.serve.handover.pair import LONG, ask, fallbacks, hold, resume
from tests.serve.http.web import GENERATE, Web, body_for
from tests.serve.rig import PATIENCE

PROMPT = LONG[:100]


def load(folder, cache_dtype):
    sizes = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 23, "kv_cache_tokens": 512}
    instance = load_instance(EngineConfig(folder, kv_cache_dtype=cache_dtype, **sizes), ServerConfig())
    instance.engine.close()  # Each worker has its own.
    return instance


@pytest.fixture(scope="module")
def loaded(tiny_folder):
    return load(tiny_folder, "int8")


def test_codes_and_their_scales_give_the_decode_worker_one_workers_bits(prefill, decode):
    handed = {"kv_transfer_params": hold(prefill, prompt=PROMPT, logprobs=1)}
    split = ask(decode, GENERATE, body_for(GENERATE, PROMPT, handed, logprobs=1))
    assert split["choices"] == ask(prefill, GENERATE, body_for(GENERATE, PROMPT, logprobs=1))["choices"]
    assert split["usage"]["prompt_tokens_details"]["cached_tokens"] == 96


def test_a_worker_with_another_cache_computes_the_prompt_itself(worker, prefill, tiny_folder, caplog):
    other = worker(like=load(tiny_folder, "fp8"))
    decode = worker(other)
    assert resume(decode, hold(other, prompt=PROMPT), PROMPT) == resume(prefill, None, PROMPT)
    assert fallbacks(decode) == {"mismatch": 1}
    assert "differ in kv_cache_dtype" in caplog.text


def test_a_gateway_can_read_the_caches_type(prefill):
    info = VllmEngineStub(prefill.channel).GetServerInfo(pb.GetServerInfoRequest(), timeout=PATIENCE)
    with Web(prefill.url) as web:
        (sample,) = [sample for sample in web.metrics() if sample.name == "vllm:cache_config_info"]
    assert info.kv_cache_dtype == sample.labels["cache_dtype"] == "int8"
