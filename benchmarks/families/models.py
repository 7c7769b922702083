"""The sizes of some published models, and an engine that runs them with random weights."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

from tokenizers import Tokenizer, models

from jax_engine import LLM, RequestOutput, SamplingParams
from jax_engine.core.plan import StepPlan
from jax_engine.runner.runner import Runner

Config = dict[str, Any]


def smollm2() -> Config:
    """SmolLM2-360M."""
    return {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_hidden_layers": 32,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }


def llama_8b() -> Config:
    """The shapes of Llama 3.1 8B."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    return smollm2() | sizes | {"head_dim": 128, "vocab_size": 128256, "tie_word_embeddings": False}


def qwen3_5(periods: int = 6) -> Config:
    """Qwen3.5-0.8B, whose period is three layers of gated DeltaNet and one of attention."""
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 4 * periods,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "tie_word_embeddings": True,
    }


def gemma4(periods: int = 7) -> Config:
    """Gemma 4 E2B, whose period is four window layers and a full one. The last four periods of seven share KV."""
    shared_periods = min(round(periods * 4 / 7), periods - 1)
    return {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
        "hidden_size": 1536,
        "hidden_size_per_layer_input": 256,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        "num_hidden_layers": 5 * periods,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * periods,
        "num_kv_shared_layers": 5 * shared_periods,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }


def gemma4_31b() -> Config:
    return gemma4() | {
        "hidden_size": 5376,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 21504,
        "use_double_wide_mlp": False,
        "num_hidden_layers": 60,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
        "num_kv_shared_layers": 0,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
    }


def gpt_oss_20b() -> Config:
    return {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
    }


def start_engine(config: Config, weights: str = "bfloat16", **settings: Any) -> LLM:
    # The engine never samples an id that has no token.
    tokenizer = Tokenizer(models.WordLevel({str(id): id for id in range(config["vocab_size"])}, unk_token="0"))
    quantization = None if weights == "bfloat16" else weights
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        tokenizer.save(f"{folder}/tokenizer.json")
        return LLM(folder, load_format="dummy", dtype="bfloat16", quantization=quantization, **settings)


def runner_of(llm: LLM) -> Runner:
    return llm._instance.runner


def random_prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    ids = range(runner_of(llm).programs.limits.vocab_size)
    return [random.choices(ids, k=length) for _ in range(count)]


def generate(llm: LLM, prompts: list[list[int]], tokens: int) -> list[RequestOutput]:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    if failed := [result.outputs[0] for result in results if result.outputs[0].finish_reason == "error"]:
        raise RuntimeError(f"{len(failed)} requests failed: {failed[0].stop_reason}")
    return results


class Launch(NamedTuple):
    """When a step was launched, and its size."""

    time: float
    sequences: int
    tokens: int


@contextmanager
def recorded_launches(llm: LLM) -> Iterator[list[Launch]]:
    launches = []
    launch = runner_of(llm).launch

    def record(plan: StepPlan) -> Any:
        launches.append(Launch(time.perf_counter(), len(plan.page_counts), len(plan.tokens)))
        return launch(plan)

    with mock.patch.object(runner_of(llm), "launch", record):
        yield launches
