import os
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.kernels.choose import choose_backend
from tests.answers import all_pages_are_back, answer, complete
from tests.oracle import cases

PARAMS = SamplingParams(seed=1, max_tokens=5, ignore_eos=True, logprobs=1, prompt_logprobs=1)


@pytest.mark.parametrize(
    ("name", "quantization"), [("qwen2_moe", None), ("granitemoe", "int4"), ("gemma3_text", "int8")]
)
def test_every_bucket_gives_the_same_bits(tmp_path, name, quantization):
    """It covers what runs in XLA between the kernels, and windows and quantised weights."""
    prompts = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (2, 7, 30, 100, 300)]
    # In bfloat16, the next rounding would hide most differences in the last bit.
    with LLM(cases.write_tiny(tmp_path, name), dtype="float32", quantization=quantization, kernel_backend="cpu") as llm:
        params = replace(PARAMS, max_tokens=40, prompt_logprobs=None)
        alone = [complete(llm, [prompt], params)[0] for prompt in prompts]
        llm.reset_prefix_cache()
        assert list(map(answer, complete(llm, prompts, params))) == list(map(answer, alone))
        # A token that was decoded alone has the same logprob when it is scored in the middle of a large step.
        scored = complete(
            llm, [prompt + r.outputs[0].token_ids for prompt, r in zip(prompts, alone, strict=True)], PARAMS
        )
    assert [result.prompt_logprobs[-40:] for result in scored] == [result.outputs[0].logprobs for result in alone]


FAULTS = {
    "an expert id equal to the expert count": lambda choices, count: count,
    "a stale, huge expert id": lambda choices, count: 2**31 - 1,
    "NaN router logits": lambda choices, count: choices,
}


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.usefixtures("quick_compilation")
def test_a_planted_routing_fault_fails_only_its_request(tmp_path, monkeypatch, backend, fault):
    kernels = type(choose_backend(backend, jax.devices()[0]))

    def faulty(self, logits, top, *rest, route=kernels.route):
        """Strikes one choice of the step's sixth token, which only the second of two prompts reaches."""
        hit = (jnp.arange(len(logits)) == 5)[:, None] & (jnp.arange(top) == 0)
        choices, weights = route(self, jnp.where(hit[:, :1], jnp.nan, logits) if "NaN" in fault else logits, top, *rest)
        return jnp.where(hit, FAULTS[fault](choices, logits.shape[1]), choices), weights

    monkeypatch.setattr(kernels, "route", faulty)
    with LLM(cases.write_tiny(tmp_path, "mixtral"), quantization="int4", kernel_backend=backend) as llm:
        healthy, struck = complete(llm, [[1, 2, 3], [4, 5, 6, 7]], PARAMS)
        assert (struck.outputs[0].finish_reason, healthy.outputs[0].finish_reason) == ("error", "length")
        assert answer(healthy) == answer(complete(llm, [[1, 2, 3]], PARAMS)[0])
        assert all_pages_are_back(llm)


SCORE = """
import sys
from jax_engine import LLM
from tests.answers import prompt_logprobs
from tests.oracle.cases import TOKENS
for backend in ("cpu", "xla"):
    print(*prompt_logprobs(LLM(sys.argv[1], dtype="float32", kernel_backend=backend, quantization="int8"), TOKENS))
"""


def test_a_program_that_turns_on_64_bit_types_gets_the_same_answers(tmp_path, pytestconfig):
    command = [sys.executable, "-c", SCORE, cases.write_tiny(tmp_path, "granitemoe")]
    environment = os.environ | {"JAX_ENABLE_X64": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath)
    errors = np.abs(np.loadtxt(output.splitlines()) - cases.golden("granitemoe")["logprobs"])
    assert (np.median(errors, axis=1) < 0.05).tolist() == [True, True]
