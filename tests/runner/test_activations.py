"""What passes between a GPU's kernels: bfloat16, with any bits in the padding rows. XLA stands in for the kernels."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_engine import LLM, SamplingParams
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.runner import start
from jax_engine.runner.page_identity import page_identity
from jax_engine.runner.paged import sum_over_devices
from jax_engine.weights.placement.mesh import AXIS
from tests import tiny
from tests.answers import answer, complete
from tests.oracle import cases

pytestmark = pytest.mark.usefixtures("quick_compilation")

SIZES = {"num_attention_heads": 8, "head_dim": 16, "num_experts": 4, "num_hidden_layers": 1, "decoder_sparse_step": 1}
MIXTURE = cases.TINY["qwen2_moe"] | SIZES | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
SETTINGS = {"dtype": "bfloat16", "max_model_len": 32, "max_num_batched_tokens": 8, "tensor_parallel_size": 2}


@dataclass(frozen=True)
class LikeAGpu(XlaBackend):
    """It fills the padding rows of each result with `filler`, and notes the type of each operation's activations."""

    name = "gpu"

    filler: float = 0
    batch_invariant: bool = False
    seen: list = field(default_factory=list, compare=False)

    def activation_dtype(self, model_dtype):
        return jnp.dtype(model_dtype)

    def _filled(self, operation, array, is_live):
        self.seen.append((operation, array.shape[-1], array.dtype.name))
        return jnp.where(is_live.reshape(-1, *[1] * (array.ndim - 1)), array, self.filler)

    def _each_filled(self, operation, arrays, live):
        return tuple(self._filled(operation, array, jnp.arange(len(array)) < live) for array in arrays)

    def linear(self, inputs, packed, live):
        return self._each_filled("linear", super().linear(inputs, packed, live), live)

    def norm(self, *arguments):
        return self._each_filled("norm", super().norm(*arguments), arguments[-1])

    def combine(self, *arguments):
        return self._each_filled("combine", [super().combine(*arguments)], arguments[-1])[0]

    def grouped_linear(self, inputs, experts, dispatch):
        served = jnp.argsort(dispatch.rows) < dispatch.counts.sum()
        return self._filled("grouped_linear", super().grouped_linear(inputs, experts, dispatch), served)

    def attend(self, queries, keys, values, rotation, pool, batch, **options):
        attended, pool = super().attend(queries, keys, values, rotation, pool, batch, **options)
        return self._each_filled("attend", [attended], batch.starts[-1])[0], pool


def engine(monkeypatch, folder, backend, **settings):
    monkeypatch.setattr(start, "choose_backend", lambda *_: backend)
    return LLM(folder, **SETTINGS, **settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("shared experts", {"load_format": "dummy"}),
        ("shared experts", {"load_format": "dummy", "enable_expert_parallel": True, "quantization": "int4"}),
        ("gptq_4bit_asymmetric_qwen3_moe", {}),  # Its columns are reordered, so the devices also gather inputs.
    ],
)
def test_activations_and_collectives_have_the_models_dtype_but_for_the_routers_logits(
    tmp_path, monkeypatch, name, settings
):
    if settings:
        tiny.write_model(tmp_path, MIXTURE, {})
    else:
        shutil.copytree(Path(cases.__file__).with_name("quantized") / name, tmp_path, dirs_exist_ok=True)
        tiny.write_tokenizer(tmp_path)
    backend = LikeAGpu()
    with engine(monkeypatch, tmp_path, backend, **settings) as llm:
        programs = llm._instance.runner.programs
        text = programs._lower_forward(8).as_text("hlo")
    experts = programs.architecture.layers[-1].experts.count
    assert {operation for operation, _, _ in backend.seen} == {"linear", "norm", "combine", "grouped_linear", "attend"}
    assert {noted for noted in backend.seen if noted[2] != "bfloat16"} == {("linear", experts, "float32")}
    collectives = set(re.findall(r"= (\w+)\[\S* (all-reduce|all-gather)\(", text))
    assert collectives == {("bf16", "all-reduce"), *([] if settings else [("bf16", "all-gather")])}


def test_nan_in_the_padding_rows_changes_no_bit(tmp_path, monkeypatch):
    def answers(filler):
        with engine(monkeypatch, tmp_path, LikeAGpu(filler), load_format="dummy", enable_expert_parallel=True) as llm:
            return list(map(answer, complete(llm, [[1, 2, 3], [4, 5]], params)))

    tiny.write_model(tmp_path, MIXTURE, {})
    params = SamplingParams(seed=0, max_tokens=4, ignore_eos=True, logprobs=2, prompt_logprobs=1, presence_penalty=1)
    clean = answers(0.0)
    assert [len(outputs[0].token_ids) for outputs, _ in clean] == [4, 4]
    assert answers(np.nan) == clean


@pytest.mark.parametrize("rows", [1, 64, 130, 256])
def test_the_devices_partial_sums_add_in_their_order_and_round_once(rows):
    random = np.random.default_rng(0)
    partial_sums = (random.normal(size=(4, rows, 256)) * 2.0 ** random.integers(0, 30, (4, rows, 256))).astype(
        jnp.bfloat16
    )
    partial_sums[2, :, ::2] = -partial_sums[0, :, ::2]  # What is left of the second then shows the order.
    mesh = Mesh(np.array(jax.devices()[:4]), (AXIS,))
    add = jax.jit(
        jax.shard_map(
            lambda shard: sum_over_devices(shard[0]), mesh=mesh, in_specs=P(AXIS), out_specs=P(), check_vma=False
        )
    )
    first, second, third, fourth = partial_sums.astype(np.float32)
    expected = (first + second + third + fourth).astype(jnp.bfloat16)
    assert (expected != (first + third + second + fourth).astype(jnp.bfloat16)).any()
    np.testing.assert_array_equal(np.asarray(add(partial_sums)).view(np.uint16), expected.view(np.uint16))
    assert "all_reduce" not in add.lower(partial_sums).as_text()


def test_workers_that_hand_pages_over_must_agree_on_batch_invariant_and_then_on_the_card(tiny_folder, monkeypatch):
    identities = []
    for batch_invariant in (False, True):
        with engine(monkeypatch, tiny_folder, LikeAGpu(batch_invariant=batch_invariant)) as llm:
            identities.append(page_identity(llm._instance.runner))
    plain, invariant = identities
    assert [name for name in plain if plain[name] != invariant[name]] == ["batch_invariant"]
    assert "the kind of device" in invariant.keys() - plain.keys()
