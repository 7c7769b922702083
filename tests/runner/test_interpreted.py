"""The whole engine on the GPU kernels: compiled on a GPU, and anywhere else interpreted under the range check."""

from functools import partialmethod

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.stages import Lowered
from tests.kernels.ranges import range_check

from jax_engine import LLM, SamplingParams
from jax_engine.kernels.gpu import attention
from jax_engine.kernels.gpu.backend import GpuBackend
from jax_engine.kernels.quantized import column_values
from jax_engine.kernels.xla import linear
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.runner import start
from tests.answers import complete
from tests.kernels.matrices import EVERY_ROUNDING
from tests.oracle import cases

pytestmark = pytest.mark.usefixtures("quick_compilation")
INTERPRET = jax.default_backend() != "gpu"
GPU = GpuBackend(INTERPRET, attention.Tiles(keys=16, span=16))  # so that short prompts have several splits
LIMITS = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_tokens": 256}  # one bucket
PROMPTS = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (3, 45, 14)]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
SEEDED = SamplingParams(seed=1, top_k=20, top_p=0.9, repetition_penalty=1.3, max_tokens=6, ignore_eos=True, logprobs=0)


@pytest.mark.parametrize(("name", "quantization", "tolerance"), [("llama", None, 1e-4), ("mixtral", "int4", 0.01)])
def test_the_engine_generates_on_the_gpu_kernels_what_it_does_on_xla(
    tmp_path, monkeypatch, name, quantization, tolerance
):
    """A GPU rounds a quantised product's operands to bfloat16. So does XLA here, or near ties would route apart."""
    monkeypatch.setattr(linear, "column_values", lambda matrix: column_values(matrix).astype(jnp.bfloat16))
    monkeypatch.setattr(Lowered, "compile", partialmethod(Lowered.compile, EVERY_ROUNDING))
    folder = cases.write_tiny(tmp_path, name)

    def generate(backend):
        monkeypatch.setattr(start, "choose_backend", lambda *_: backend)
        settings = {"kernel_backend": backend.name, "dtype": "float32", "quantization": quantization}
        with range_check(), LLM(folder, **settings, **LIMITS) as llm:
            assert llm.config.kernel_backend == backend.name
            outputs = [result.outputs[0] for result in complete(llm, PROMPTS, [GREEDY, GREEDY, SEEDED])]
        scores = [[step[id].logprob for id, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs]
        return [output.token_ids for output in outputs], scores

    (tokens, scores), (expected_tokens, expected_scores) = generate(GPU), generate(XlaBackend())
    assert tokens == expected_tokens
    np.testing.assert_allclose(scores, expected_scores, atol=tolerance)
