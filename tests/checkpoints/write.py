"""Writes this release's checkpoints, for every later one to read: `python -m tests.checkpoints.write`.

Run it once for a new format version, with models that need that version, and never replace an earlier version's
folder. The expected logprobs come from the source model, not from the checkpoint.
"""

import json
import shutil
import tempfile
from pathlib import Path

from jax_engine import LLM
from jax_engine.weights.folder import FORMAT_VERSION
from tests import tiny
from tests.answers import prompt_logprobs
from tests.oracle import cases

SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
DENSE = tiny.LLAMA | SMALL | {"tie_word_embeddings": True}
MIXTURE = cases.TINY["qwen2_moe"] | SMALL | {"tie_word_embeddings": True, "decoder_sparse_step": 1}
MIXTURE |= {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 20}


def write(source, target, dtype, **settings):
    with LLM(source, dtype=dtype, kernel_backend="xla", **settings) as llm:
        llm.save(target)
    with LLM(source, dtype="float32", kernel_backend="xla", **settings) as llm:
        expected = {"tokens": cases.TOKENS, "logprobs": prompt_logprobs(llm, cases.TOKENS).round(5).tolist()}
    (target / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        version = Path(scratch, f"version-{FORMAT_VERSION}")  # Orbax records where it wrote.
        write(tiny.write_model(Path(scratch, "dense"), DENSE), version / "fp8", "float32", quantization="fp8")
        mixture = tiny.write_model(
            Path(scratch, "mixture"), MIXTURE | {"quantization_config": {"quant_algo": "NVFP4"}}, {}
        )
        write(mixture, version / "nvfp4", "float32", load_format="dummy")
        shutil.copytree(version, Path(__file__).with_name(version.name))
