"""Opens what we save with transformers and PEFT: `python -m tests.oracle.check_exports [CASE ...]`.

For each tiny checkpoint it changes every weight, saves a Hugging Face folder, and saves an adapter on every matrix.
Their logits must be those of `forward`. It needs the `oracle` extra. The tests do not.
"""

import sys
import tarfile
import tempfile
import traceback
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from jax_engine import LLM
from tests import tiny
from tests.oracle import cases, gguf_cases
from tests.oracle.write_goldens import load
from tests.weights.adapters.support import trained

TOKENS = np.array([cases.TOKENS])
SETTINGS = {"dtype": "float32", "kernel_backend": "xla", "max_model_len": 64, "kv_cache_tokens": 64, "max_num_seqs": 1}
QUANTIZED = cases.FOLDER.parent / "quantized"


def compare(model, llm, weights, adapter=None):
    expected = jax.jit(llm.forward)(weights, TOKENS, adapter=adapter).logits
    np.testing.assert_allclose(model(input_ids=torch.tensor(TOKENS)).logits, expected, atol=2e-3, rtol=1e-4)


def check_model(llm, folder):
    llm.save(folder, format="huggingface")
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    compare(load(folder), llm, llm.weights())
    theirs = AutoTokenizer.from_pretrained(folder)
    assert theirs.get_vocab().items() >= llm.get_tokenizer().get_vocab().items()


def check_adapter(llm, base, folder):
    adapter = trained(llm.new_adapter(rank=3, alpha=5, target_modules=r".*(?<!mixer\.out_proj)"))
    llm.save_adapter(adapter, folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = PeftModel.from_pretrained(load(base), folder)
    compare(model, llm, llm.weights(), adapter)


def check_floats(case, folder):
    base = cases.write_tiny(folder / "base", case)
    with LLM(base, **SETTINGS) as llm:
        check_adapter(llm, base, folder / "adapter")
        llm.update_weights(jax.tree.map(lambda weight: np.asarray(weight) * 0.9 + 0.002, llm.weights()))
        check_model(llm, folder / "saved")


def check_quantized(name, folder):
    tiny.write_tokenizer(folder)
    with LLM(QUANTIZED / name, tokenizer=str(folder), **SETTINGS) as llm:
        check_model(llm, folder / "saved")


def check_gguf(name, folder):
    with tarfile.open(gguf_cases.ARCHIVE) as archive:
        (folder / name).write_bytes(archive.extractfile(name).read())
    tiny.write_tokenizer(folder)
    with LLM(folder / name, tokenizer=str(folder), **SETTINGS) as llm:
        llm.update_weights(jax.tree.map(lambda weight: tiny.random_tensor("", weight.shape), llm.weights()))
        if name == "llama.gguf":
            with pytest.raises(ValueError, match="rope_freqs"):
                llm.save(folder / "saved", format="huggingface")
        else:
            check_model(llm, folder / "saved")


CHECKS = dict.fromkeys(cases.TINY, check_floats) | {f"{name}.gguf": check_gguf for name in gguf_cases.CASES}
CHECKS |= {str(file.parent.relative_to(QUANTIZED)): check_quantized for file in QUANTIZED.rglob("config.json")}


@torch.no_grad()
def main(names):
    failed = []
    for name in names or CHECKS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                CHECKS[name](name, Path(folder))
            except Exception:
                traceback.print_exc(-2)
                failed.append(name)
        print(name, "FAILED" if name in failed else "passed", flush=True)
    sys.exit(f"These failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
