import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_engine import LLM, SamplingParams
from jax_engine.kernels.choose import choose_backend
from jax_engine.model.layers import Linear
from jax_engine.model.operations import Router
from jax_engine.runner.paged import PagedOperations
from jax_engine.weights.modules import with_values
from jax_engine.weights.placement.mesh import AXIS
from jax_engine.weights.placement.place import placer
from tests import tiny
from tests.answers import complete
from tests.oracle import cases
from tests.oracle.configs import DIVISIBLE_SIZES

pytestmark = pytest.mark.usefixtures("quick_compilation")

# There are two KV heads, so four devices hold copies.
SIZES = DIVISIBLE_SIZES | {"num_hidden_layers": 1, "num_experts": 8}
DENSE = cases.TINY["llama_tied_with_biases"] | SIZES
ONE_KV_HEAD = cases.TINY["qwen3_moe_stacked"] | SIZES | {"num_key_value_heads": 1, "moe_intermediate_size": 64}

# A model, its kernels and on-load quantisation, and its meshes as (devices, expert parallel).
MODELS = {
    "dense": (DENSE, "cpu", None, [(2, False), (4, True)]),
    "mixture": (cases.DIVISIBLE_MIXTURE, "cpu", None, [(4, False), (2, True)]),
    "dense int8": (DENSE, "cpu", "int8", [(4, False)]),
    "mixture int4": (ONE_KV_HEAD, "cpu", "int4", [(2, False), (4, True)]),
    "act-order mixture": ("gptq_4bit_asymmetric_qwen3_moe", "xla", None, [(4, False), (2, True)]),
}


def greedy(folder, **settings):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    with LLM(folder, dtype="float32", max_num_batched_tokens=8, max_model_len=64, max_logprobs=0, **settings) as llm:
        outputs = [result.outputs[0] for result in complete(llm, [cases.TOKENS[:21], cases.TOKENS[30:33]], params)]
    logprobs = [[at[token].logprob for token, at in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs]
    return [output.token_ids for output in outputs], logprobs


@pytest.mark.parametrize("name", MODELS)
def test_several_devices_give_the_greedy_tokens_of_one(tmp_path, name):
    model, backend, quantization, meshes = MODELS[name]
    settings = {"kernel_backend": backend, "quantization": quantization}
    if isinstance(model, str):
        shutil.copytree(Path(cases.__file__).with_name("quantized") / model, tmp_path, dirs_exist_ok=True)
        tiny.write_tokenizer(tmp_path)
    else:
        tiny.write_model(tmp_path, model, {})
        settings["load_format"] = "dummy"
    expected_tokens, expected_logprobs = greedy(tmp_path, **settings)
    for size, expert_parallel in meshes:
        tokens, logprobs = greedy(
            tmp_path, tensor_parallel_size=size, enable_expert_parallel=expert_parallel, **settings
        )
        assert tokens == expected_tokens, (size, expert_parallel)
        # The native kernels round a quantised layer's inputs to 8 bits, and a sum's last bit can tip that rounding.
        np.testing.assert_allclose(logprobs, expected_logprobs, atol=0.02 if quantization else 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_an_expert_that_no_device_has_spoils_only_its_token(monkeypatch, backend):
    random = np.random.default_rng(0)
    backend = choose_backend(backend, jax.devices()[0])
    mesh = Mesh(np.array(jax.devices()[:4]), (AXIS,))
    up, down, bias, inputs, weights = (
        random.normal(size=shape).astype("f") for shape in [(8, 6, 5), (8, 5, 6), (8, 5), (7, 5), (7, 2)]
    )
    # No valid choice is the third device's, so it has no rows at all.
    choices = np.array([[0, 7], [8, 1], [2, 3], [6, -1], [2**31 - 1, 0], [1, 6], [3, -(2**31)]], np.int32)
    place = placer(backend, mesh, expert_parallel=True)
    grouped_linear = backend.grouped_linear
    modules = (
        place(with_values(Linear(5, [6], "outputs", jnp.float32, experts=8), [up])),
        place(with_values(Linear(6, [5], "inputs", jnp.float32, bias=True, experts=8), [down, bias])),
    )

    def with_unserved_rows_spoilt(_, rows, packed, dispatch):
        served = jnp.argsort(dispatch.rows) < dispatch.counts.sum()
        return jnp.where(served[:, None], grouped_linear(rows, packed, dispatch), jnp.nan)

    def experts(*modules):
        ops = PagedOperations(backend, None, None, jnp.int32(7), {}, [])
        return ops.experts(jnp.asarray(inputs), None, Router(per_token=2, renormalized=False), *modules)

    monkeypatch.setattr(type(backend), "route", lambda *_: (jnp.asarray(choices), jnp.asarray(weights)))
    monkeypatch.setattr(type(backend), "grouped_linear", with_unserved_rows_spoilt)
    outputs = jax.jit(jax.shard_map(experts, mesh=mesh, in_specs=P(AXIS), out_specs=P(), check_vma=False))(*modules)
    expected = np.full((7, 5), np.nan)
    for token in (0, 2, 5):
        expected[token] = weights[token] @ [down[e] @ up[e] @ inputs[token] + bias[e] for e in choices[token]]
    np.testing.assert_allclose(outputs, expected, atol=1e-4)
