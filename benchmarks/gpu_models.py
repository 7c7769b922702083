"""Times a whole model of real shape, with random weights, through `LLM`. Run it through benchmarks/gpu.py."""

import argparse
import json
import random
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from jax_engine import LLM
from jax_engine.cli.bench import measure
from jax_engine.kernels.gpu.backend import GpuBackend
from tests import tiny

CONFIGS = Path(tiny.__file__).parent / "devices" / "configs"


class Model(NamedTuple):
    name: str
    quantization: str | None
    layers: int
    target_ms: float | None  # a token of one request, on an H100


MODELS = {
    "llama": Model("Llama-3.1-8B", None, 32, 6.4),
    "qwen": Model("Qwen3-30B-A3B", "int4", 12, None),  # a quarter of its layers, to load and compile in time
}
# Requests, and tokens in each prompt and answer. Every new shape of step compiles, so the target's workload goes first.
WORKLOADS = ((1, 128, 128), (32, 128, 64), (1, 4096, 64))
TINY = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "head_dim": 16}
TINY |= {key: tiny.LLAMA[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--smoke", action="store_true")
    options, start = parser.parse_args(), time.monotonic()
    model, workloads = MODELS[options.model], ((1, 4, 8),) if options.smoke else WORKLOADS
    published = json.loads((CONFIGS / f"{model.name}.json").read_text())
    config = published | {"num_hidden_layers": model.layers} | (TINY if options.smoke else {})
    length = max(prompt + answer for _, prompt, answer in workloads) + 1
    settings = {"load_format": "dummy", "kernel_backend": "gpu", "quantization": model.quantization}
    settings |= {"max_model_len": length, "kv_cache_tokens": 16 * length, "enable_prefix_caching": False}
    # No setting runs the GPU kernels on a CPU.
    interpreted = mock.patch("jax_engine.runner.start.choose_backend", return_value=GpuBackend(interpret=True))
    with tempfile.TemporaryDirectory() as folder, interpreted if options.smoke else nullcontext():
        Path(folder, "config.json").write_text(json.dumps(config))
        tiny.write_tokenizer(Path(folder))
        llm = LLM(folder, max_num_seqs=max(batch for batch, _, _ in workloads), **settings)
    with llm:
        layers = f"{config['num_hidden_layers']} of {published['num_hidden_layers']} layers"
        form = f"{llm.config.quantization or llm.config.dtype} on the {llm.config.kernel_backend} kernels"
        print(f"{model.name}, {layers}, {form}: started in {time.monotonic() - start:.0f} s")
        print("requests  prompt  prefill tokens/s  decode tokens/s  ms a token")
        for index, (batch, prompt, answer) in enumerate(workloads):
            row = measure(llm, random.Random(0), batch, prompt, answer, repeats=3)
            rate = row.decode_tokens_per_s or float("nan")
            step_ms, verdict = 1000 * batch / rate, ""
            if model.target_ms and index == 0 and not options.smoke:
                verdict = f" (target {model.target_ms} on an H100: {'met' if step_ms < model.target_ms else 'MISSED'})"
            print(f"{batch:8}  {prompt:6}  {row.prefill_tokens_per_s:16.0f}  {rate:15.0f}  {step_ms:10.2f}{verdict}")


if __name__ == "__main__":
    main()
