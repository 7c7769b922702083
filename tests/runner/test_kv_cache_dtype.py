"""The engine with an 8-bit KV cache. tests/kernels/test_quantized_pool.py checks the rounding itself."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_engine import LLM
from jax_engine.model.families import read_architecture
from jax_engine.runner.page_identity import page_identity
from jax_engine.runner.step_memory import compiled_step_bytes
from jax_engine.weights.kv_scales import KvScales, by_layer
from jax_engine.weights.loading import weight_bytes
from tests import tiny
from tests.answers import all_pages_are_back, answer, complete, prompt_logprobs, totals
from tests.oracle import cases
from tests.runner.varied_requests import BASE, PROMPTS

SETTINGS = {"dtype": "float32", "kernel_backend": "cpu", "max_model_len": 128, "max_num_seqs": 4}
SETTINGS |= {"max_num_batched_tokens": 23, "kv_cache_tokens": 176}


def logprobs_of(folder, cache_dtype, **settings):
    with LLM(folder, kv_cache_dtype=cache_dtype, **SETTINGS | settings) as llm:
        return prompt_logprobs(llm, cases.TOKENS)


def scale_tensors(layers, keys, values):
    names = {"self_attn.k_scale": keys, "self_attn.v_proj.v_scale": values, "self_attn.q_scale": 3}
    return {f"model.layers.{n}.{name}": np.array(scale, "f") for n in range(layers) for name, scale in names.items()}


@pytest.mark.parametrize(("name", "cache_dtype"), [("gemma4_text", "int8"), ("deepseek_v3", "fp8")])
@pytest.mark.usefixtures("eager_drafts")
def test_chunks_cache_hits_preemption_and_drafts_change_no_bit(tmp_path, name, cache_dtype):
    """Between them, the models have windows, layers that share a pool, and latent attention."""
    folder = cases.write_tiny(tmp_path, name)
    prompts = [prompt[:85] for prompt in PROMPTS[:4]]
    params = replace(BASE, allowed_token_ids=[1, 2, 3])
    with LLM(folder, kv_cache_dtype=cache_dtype, enable_prefix_caching=False, **SETTINGS) as llm:
        solo = [answer(complete(llm, [prompt], params)[0]) for prompt in prompts]
        errors = np.abs(prompt_logprobs(llm, cases.TOKENS) - cases.golden(name)["logprobs"])
        assert 1e-3 < np.median(errors) < 0.2
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 3}
    with LLM(folder, kv_cache_dtype=cache_dtype, speculative_config=drafts, **SETTINGS) as llm:
        results = complete(llm, prompts, params)
        assert list(map(answer, results)) == solo
        accepted, drafted = totals(results)
        assert 0 < accepted < drafted
        assert llm._instance.engine.loop.scheduler.preemptions > 0
        _, (again,) = (complete(llm, prompts[1:2], params) for _ in range(2))
        assert (answer(again), again.num_cached_tokens) == (solo[1], 80)
        assert all_pages_are_back(llm)


@pytest.mark.usefixtures("quick_compilation")
def test_a_checkpoints_scales_bring_its_keys_and_values_into_range_and_survive_a_save(tiny_folder, tmp_path):
    """The model is the tiny one, with keys that FP8 would round to zero and values that it would clamp."""
    factors = {"q_proj": 2.0**14, "k_proj": 2.0**-14, "v_proj": 2.0**12, "o_proj": 2.0**-12}
    tensors = {name: array * factors.get(name.split(".")[-2], 1) for name, array in tiny.llama_tensors().items()}
    tensors |= scale_tensors(2, keys=2.0**-14, values=[[2.0**11], [2.0**12]])
    calibrated = tiny.write_model(tmp_path / "calibrated", tensors=tensors)
    with LLM(calibrated, **SETTINGS) as llm:
        np.testing.assert_allclose(prompt_logprobs(llm, cases.TOKENS), cases.golden("llama")["logprobs"], atol=3e-4)
        llm.save(tmp_path / "saved")
    expected = logprobs_of(tiny_folder, "fp8")
    for folder in (calibrated, tmp_path / "saved"):
        np.testing.assert_array_equal(logprobs_of(folder, "fp8"), expected)


@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text", "deepseek_v3"])
@pytest.mark.usefixtures("quick_compilation")
def test_scales_are_undone_around_qk_norms_shared_pools_and_latents(tmp_path, name):
    """Within E5M2's wide range, dividing by a power of two changes no rounding."""
    scales = scale_tensors(len(read_architecture(cases.TINY[name]).layers), keys=2.0**-6, values=2.0**-4)
    calibrated = tiny.write_model(tmp_path / "calibrated", cases.TINY[name], cases.tensors(name) | scales)
    expected = logprobs_of(cases.write_tiny(tmp_path / "plain", name), "fp8_e5m2")
    np.testing.assert_allclose(logprobs_of(calibrated, "fp8_e5m2"), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.layers.1.self_attn.k_scale", {1: KvScales(keys=0.5)}),
        ("model.layers.1.self_attn.attn.v_scale", {1: KvScales(values=0.5)}),
        ("model.layers.1.self_attn.k_proj.k_scale", {1: KvScales(keys=0.5)}),
        ("model.layers.1.self_attn.v_proj.output_scale", {1: KvScales(values=0.5)}),
        ("model.layers.0.self_attn.kv_scale", {0: KvScales(0.5, 0.5)}),
        ("model.layers.0.self_attn.k_zero_point", {}),
        ("model.layers.0.self_attn.k_proj.weight_scale", {}),
        ("vision.layers.0.self_attn.k_scale", {}),
    ],
)
def test_each_spelling_of_a_scale_reaches_its_layer(name, expected):
    assert by_layer({name: 0.5}, read_architecture(tiny.LLAMA)) == expected


@pytest.mark.parametrize("scale", [0, -1, np.nan])
def test_an_unusable_scale_is_refused_by_name_only_for_fp8(tmp_path, scale):
    folder = tiny.write_model(tmp_path, tensors=tiny.llama_tensors() | scale_tensors(2, keys=scale, values=1))
    LLM(folder, kv_cache_dtype="int8", **SETTINGS).close()
    with pytest.raises(ValueError, match=r"model\.layers\.0\.self_attn\.k_scale in the checkpoint's scales"):
        LLM(folder, kv_cache_dtype="fp8", **SETTINGS)


def test_workers_differ_if_only_their_scales_do(tmp_path):
    identities = []
    for scale in (1.5, 2):
        folder = tiny.write_model(tmp_path / str(scale), tensors=tiny.llama_tensors() | scale_tensors(2, scale, 1))
        with LLM(folder, kv_cache_dtype="fp8", **SETTINGS) as llm:
            identities.append(page_identity(llm._instance.runner).items())
    assert {name for name, _ in identities[0] ^ identities[1]} == {"the KV cache's scales"}


def test_int8_is_refused_for_latent_attention(tmp_path):
    with pytest.raises(ValueError, match="kv_cache_dtype int8 is not supported for a model with latent attention"):
        LLM(cases.write_tiny(tmp_path, "deepseek_v3"), kv_cache_dtype="int8", **SETTINGS)


@pytest.mark.parametrize(("cache_dtype", "head_bytes"), [("auto", 2 * 32), ("fp8", 32), ("int8", 32 + 2)])
def test_the_same_memory_holds_twice_the_tokens_of_a_model_and_its_draft(tiny_folder, cache_dtype, head_bytes):
    """The native kernels pad a head of 20 to 32."""
    drafts = {"model": str(tiny_folder)}
    with LLM(tiny_folder, kv_cache_dtype=cache_dtype, kv_cache_memory_bytes="1M", speculative_config=drafts) as llm:
        token_bytes = 2 * (2 * 2 * 2 * head_bytes + 4)  # two models of two layers and two KV heads, and the token's id
        assert llm.config.kv_cache_tokens == 2**20 // token_bytes // 16 * 16 - 16
        assert weight_bytes([runner.pools for runner in llm._instance.runners]) <= 2**20


def test_xla_on_two_devices_updates_codes_and_scales_in_place_and_agrees_with_the_native_kernels(tiny_folder):
    settings = {"kernel_backend": "xla", "tensor_parallel_size": 2, "kv_cache_tokens": 2**20}
    with LLM(tiny_folder, kv_cache_dtype="int8", **SETTINGS | settings) as llm:
        np.testing.assert_allclose(prompt_logprobs(llm, cases.TOKENS), logprobs_of(tiny_folder, "int8"), atol=0.01)
        programs = llm._instance.runner.programs
        assert compiled_step_bytes(programs) < min(map(weight_bytes, jax.tree.leaves(programs.pool_shards))) / 4
