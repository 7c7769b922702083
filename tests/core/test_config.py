import subprocess
import sys
from pathlib import Path

import pytest

from jax_engine.core.config import EngineConfig


def config(**settings):
    return EngineConfig.from_settings({"model": "m", **settings})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("model", value) for value in ("", None, 3)],
        *[("dtype", value) for value in ("int8", ["auto"])],
        *[("max_num_seqs", value) for value in (0, 1.5, True, "8")],
        *[("block_size", value) for value in (0, 12, 24)],
        *[("gpu_memory_utilization", value) for value in (0, 1.1, float("nan"))],
        ("max_model_len", 1),
        ("max_num_batched_tokens", 0),
        ("kv_cache_tokens", -1),
        ("max_logprobs", -1),
        ("seed", 2**63),
        ("enable_prefix_caching", "false"),
        ("logprobs_mode", "raw_logits"),
        ("enable_dbo", True),
        ("kv_cache_dtype", "nvfp4"),
        ("quantization", "bitsandbytes"),
        ("pipeline_parallel_size", 2),
        ("hf_overrides", lambda config: config),
        *[("speculative_config", value) for value in ("ngram", {"method": "ngrm"}, {"method": "draft_model"})],
        *[("speculative_config", {key: 0}) for key in ("num_speculative_tokens", "prompt_lookup_max", "tree", 3)],
        ("speculative_config", {"prompt_lookup_min": 3, "prompt_lookup_max": 2}),
        ("speculative_config", {"method": "ngram", "quantization": "int8"}),
        ("mm_processor_kwargs", {"fps": 4}),
        ("override_generation_config", {"num_beams": 2}),
        *[("max_model_len", value) for value in ("1.5K", "8kb", -2, "")],
    ],
)
def test_a_bad_or_unsupported_setting_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        config(**{name: value})


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"is it max_model_len\?"):
        config(max_model_length=5)


def test_vllm_settings_that_change_no_answer_are_accepted():
    harmless = {"enforce_eager": True, "trust_remote_code": True, "enable_chunked_prefill": False, "swap_space": 4}
    assert config(enable_lora=False, quantization=None, tokenizer_mode="auto", **harmless) == config()


def test_none_leaves_a_setting_at_its_default():
    assert config(max_num_seqs=None, enable_prefix_caching=None, dtype=None, seed=None) == config()


def test_paths_and_aliases_become_plain_values():
    assert config(model=Path("a/b"), dtype="float") == EngineConfig(model="a/b", dtype="float32")


def test_core_does_not_import_jax():
    program = """
import importlib, pkgutil, sys
import jax_engine.core as core
for module in pkgutil.walk_packages(core.__path__, "jax_engine.core."):
    importlib.import_module(module.name)
print("jax_engine.core.engine" in sys.modules, {"jax", "jaxlib", "flax", "torch", "transformers"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True set()"
