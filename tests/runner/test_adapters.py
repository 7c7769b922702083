"""The engine's adapters give PEFT's logprobs, and keep the promises."""

import shutil

import jax
import numpy as np
import pytest

from jax_engine import LLM, InvalidRequestError, LoRARequest, SamplingParams
from tests import tiny
from tests.answers import SMALL, all_pages_are_back, answer, before_steps, complete, prompt_logprobs
from tests.compilation import no_compilation
from tests.oracle import cases
from tests.runner.varied_requests import PARAMS, PROMPTS
from tests.weights.adapters.support import adapter_tensors, peft_logprobs, trained, write_adapter, write_base

SETTINGS = {"kernel_backend": "cpu", "max_model_len": 352}
KINDS = ["llama", "llama_queries_and_values", "llama_rslora", "llama_patterns", "llama_last_layer"]


def request_for(folder):
    return LoRARequest("tuned", 1, folder)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Of different ranks and modules, so that a slot's next adapter does not cover its last."""
    return {kind: request_for(write_adapter(tmp_path_factory.mktemp(kind), kind)) for kind in KINDS}


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, enable_lora=True, max_loras=2, dtype="float32", **SETTINGS) as llm:
        yield llm


def test_adapters_that_take_turns_in_the_slots_give_the_logprobs_of_peft(llm, adapters):
    for kind in KINDS + KINDS[:1]:
        found = prompt_logprobs(llm, cases.TOKENS, lora_request=adapters[kind])
        np.testing.assert_allclose(found, peft_logprobs(kind), atol=2e-4)
        assert np.abs(found - prompt_logprobs(llm, cases.TOKENS)).max() > 0.02


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("phi3", {"kernel_backend": "xla"}),
        ("gpt2", {}),
        ("llama_patterns", {"tensor_parallel_size": 2}),
        ("experts_stacked", {"kernel_backend": "xla"}),
        ("experts_one_by_one", {"tensor_parallel_size": 2}),
        ("experts_up_alone", {}),
        ("gpt_oss", {"tensor_parallel_size": 4, "enable_expert_parallel": True}),
        ("deepseek_v3", {}),
        ("qwen3_next", {"tensor_parallel_size": 2}),
        ("qwen3_5", {}),
        ("nemotron_h", {}),
        ("lfm2", {}),
        ("gemma3", {}),
    ],
    ids=str,
)
def test_each_kind_of_layer_and_mesh_gives_the_logprobs_of_peft(tmp_path, case, settings):
    modules = {"tuned": write_adapter(tmp_path / "adapter", case)}
    settings = SMALL | {"dtype": "float32", "lora_modules": modules, "max_loras": 2} | settings
    with LLM(write_base(tmp_path / "base", case), **settings) as llm:
        found = prompt_logprobs(llm, cases.TOKENS, lora_request=LoRARequest("tuned"))
    np.testing.assert_allclose(found, peft_logprobs(case), atol=2e-4)


@pytest.mark.parametrize(("dtype", "quantization"), [("float32", None), ("bfloat16", None), ("bfloat16", "int4")])
def test_other_adapters_change_no_bit_and_a_request_with_none_keeps_its_own(
    tiny_folder, adapters, monkeypatch, dtype, quantization
):
    settings = SETTINGS | {"dtype": dtype, "quantization": quantization}
    chosen = [adapters["llama"], None, adapters["llama_rslora"], adapters["llama_patterns"], None, adapters["llama"]]
    with LLM(tiny_folder, **settings) as plain:
        without = list(map(answer, complete(plain, PROMPTS, PARAMS)))
    with LLM(tiny_folder, enable_lora=True, max_loras=2, **settings) as llm:
        alone = [
            answer(complete(llm, [prompt], params, lora_request=adapter)[0])
            for prompt, params, adapter in zip(PROMPTS, PARAMS, chosen, strict=True)
        ]
        llm.reset_prefix_cache()
        plans = before_steps(monkeypatch, llm, lambda _: None)
        together = list(map(answer, complete(llm, PROMPTS, PARAMS, lora_request=chosen)))
        assert all_pages_are_back(llm)
    assert together == alone
    assert any(set(plan.adapter_slots) == {0, 1, 2} for plan in plans)
    assert [one == other for one, other in zip(alone, without, strict=True)] == [adapter is None for adapter in chosen]


@pytest.mark.usefixtures("quick_compilation")
def test_an_adapter_over_a_quantised_and_sharded_base_gives_the_logprobs_of_forward(tmp_path):
    base = shutil.copytree(cases.FOLDER.parent / "quantized" / "gptq_4bit_act_order", tmp_path / "base")
    tiny.write_tokenizer(base)
    tokens = np.array(cases.TOKENS)
    settings = SMALL | {"dtype": "float32", "kernel_backend": "xla", "tensor_parallel_size": 2}
    with LLM(base, enable_lora=True, **settings) as llm:
        adapter = trained(llm.new_adapter(rank=3))
        logits, _ = jax.jit(llm.forward)(llm.weights(), tokens, adapter=adapter)
        found = prompt_logprobs(llm, cases.TOKENS, lora_request=LoRARequest(adapter=adapter))
        assert np.abs(found - prompt_logprobs(llm, cases.TOKENS)).max() > 0.02
    np.testing.assert_allclose(found, jax.nn.log_softmax(logits)[np.arange(len(found)), tokens[1:]], atol=2e-4)


def test_loading_an_adapter_compiles_nothing(llm, tmp_path):
    prompt_logprobs(llm, cases.TOKENS)
    with no_compilation():
        prompt_logprobs(llm, cases.TOKENS, lora_request=request_for(write_adapter(tmp_path, "llama_patterns", seed=5)))


def test_cached_pages_belong_to_the_adapters_content_and_not_to_its_name(llm, tmp_path):
    def cached_and_answer(folder):
        (result,) = complete(llm, PROMPTS[4:5], PARAMS[5], lora_request=folder and request_for(folder))
        return result.num_cached_tokens, answer(result)

    llm.reset_prefix_cache()
    folder = write_adapter(tmp_path / "first", seed=1)
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert cached_and_answer(None)[0] == 0
    cached, first = cached_and_answer(folder)
    assert cached == 0
    cached, second = cached_and_answer(write_adapter(folder, seed=2))
    assert cached == 0 and second != first
    assert cached_and_answer(copy) == (96, first)


def test_an_adapter_that_overflows_fails_only_its_own_request(llm, adapters, tmp_path):
    huge = {name: tensor * 1e25 for name, tensor in adapter_tensors().items()}
    broken = request_for(write_adapter(tmp_path, tensors=huge))
    chosen = [None, broken, adapters["llama"]]
    results = complete(llm, PROMPTS[2:5], PARAMS[5], lora_request=chosen)
    assert results[1].outputs[0].finish_reason == "error"
    assert list(map(answer, results[::2])) == list(
        map(answer, complete(llm, PROMPTS[2:5:2], PARAMS[5], lora_request=chosen[::2]))
    )


def test_drafts_change_no_bit_of_an_adapters_answer(tiny_folder, llm, adapters, eager_drafts):
    params = SamplingParams(temperature=0.3, seed=3, max_tokens=24, ignore_eos=True, logprobs=1)
    (expected,) = complete(llm, PROMPTS[:1], params, lora_request=adapters["llama_last_layer"])
    speculation = {"model": str(tiny_folder), "num_speculative_tokens": 3}
    with LLM(
        tiny_folder, enable_lora=True, max_loras=2, dtype="float32", speculative_config=speculation, **SETTINGS
    ) as drafting:
        (found,) = complete(drafting, PROMPTS[:1], params, lora_request=adapters["llama_last_layer"])
    assert found.outputs[0].num_accepted_tokens
    assert found.outputs[0].logprobs == expected.outputs[0].logprobs


def test_a_wrong_request_is_refused_with_its_cause(llm, tiny_llm, tiny_folder, adapters, tmp_path):
    for engine, request, cause in [
        (tiny_llm, adapters["llama"], "enable_lora"),
        (llm, "tuned", "must be a LoRARequest"),
        (llm, LoRARequest("tuned"), "no adapter 'tuned'"),
        (llm, [None, None], "2 items for 1 prompts"),
        (llm, request_for(tiny_folder), "adapter_config.json"),
        (llm, request_for(write_adapter(tmp_path, "gpt2")), "another model"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause) as refusal:
            complete(engine, PROMPTS[:1], PARAMS[5], lora_request=request)
        assert refusal.value.field == "lora_request"
    with pytest.raises(ValueError, match="needs max_lora_rank 16"):
        LLM(tiny_folder, lora_modules={"wide": adapters["llama_rslora"].lora_path}, max_lora_rank=8)
