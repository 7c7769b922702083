"""The whole engine on the GPU kernels: compiled on a GPU, and anywhere else interpreted."""

from dataclasses import replace

import numpy as np
import pytest
from jax import lax

from jax_engine import LLM, SamplingParams
from jax_engine.kernels.quantized import column_values
from jax_engine.kernels.xla import linear
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.runner import start
from tests.answers import answer, complete, prompt_logprobs
from tests.kernels.cards import GPUS
from tests.oracle import cases

pytestmark = [
    pytest.mark.skipif(not GPUS, reason="this JAX is too old for the GPU kernels"),
    pytest.mark.usefixtures("quick_compilation"),
]
LIMITS = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_tokens": 256}  # one bucket
PROMPTS = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (3, 45, 14)]
SEEDED = SamplingParams(seed=1, top_k=20, top_p=0.9, repetition_penalty=1.3, max_tokens=4, ignore_eos=True, logprobs=1)


class RoundingXla(XlaBackend):
    """It rounds activations as the GPU back end does."""

    def activation_dtype(self, model_dtype):
        return model_dtype


def engine(monkeypatch, folder, backend, **settings):
    monkeypatch.setattr(start, "choose_backend", lambda *_: backend)
    return LLM(folder, kernel_backend=backend.name, enable_prefix_caching=False, **LIMITS | settings)


@pytest.mark.parametrize(
    ("name", "quantization", "card"), [("llama", None, 0), ("mixtral", "int4", 1), ("qwen3", "int4", 2)]
)
def test_the_gpu_kernels_are_as_near_to_float32_as_xla_is_in_bfloat16(tmp_path, monkeypatch, name, quantization, card):
    """Two back ends that round to bfloat16 cannot be held to a small bound on each logprob.

    A sum's last bit, which follows the processor and JAX's version, now and then tips one activation's rounding. In the
    tiny int4 Mixtral, one such tip moves a logprob by 0.011. So each is compared with float32, over a whole prompt.
    """
    folder = cases.write_tiny(tmp_path, name)

    def logprobs(backend, dtype):
        with engine(monkeypatch, folder, backend, dtype=dtype, quantization=quantization) as llm:
            assert llm.config.kernel_backend == backend.name
            return prompt_logprobs(llm, PROMPTS[1])

    exact = logprobs(XlaBackend(), "float32")
    gpu = [*GPUS.values()][card % len(GPUS)]
    # The GPU kernels also round each quantised weight.
    monkeypatch.setattr(linear, "column_values", lambda matrix: lax.reduce_precision(column_values(matrix), 8, 7))
    gpu_errors, xla_errors = (np.abs(logprobs(backend, "bfloat16") - exact) for backend in (gpu, RoundingXla()))
    assert np.median(gpu_errors) < 2 * np.median(xla_errors) < exact.std() / 10
    assert np.quantile(gpu_errors, 0.9) < 2 * np.quantile(xla_errors, 0.9)


def test_with_batch_invariant_an_answer_has_the_same_bits_alone_and_in_larger_buckets(tmp_path, monkeypatch):
    backend = replace([*GPUS.values()][1 % len(GPUS)], batch_invariant=True)
    settings = {"dtype": "bfloat16", "batch_invariant": True, "max_num_batched_tokens": 16}
    with engine(monkeypatch, cases.write_tiny(tmp_path, "mixtral"), backend, **settings) as llm:
        alone = complete(llm, PROMPTS[:1], SEEDED)[0]
        together = complete(llm, [PROMPTS[2][:9], PROMPTS[0], PROMPTS[2]], SEEDED)[1]
        assert len({key for key in llm._instance.runner.programs.executables if key[0] == "forward"}) == 2
    assert answer(together) == answer(alone)
    assert alone.outputs[0].finish_reason == "length"
