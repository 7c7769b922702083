"""An accelerator's start-up, on CPU devices that pass for GPUs."""

from dataclasses import dataclass

import jax
import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.runner import start
from jax_engine.runner.memory import Memory
from tests.answers import answer, complete
from tests.oracle import cases

pytestmark = pytest.mark.usefixtures("quick_compilation")
CARD = 2**23
SETTINGS = {"max_num_batched_tokens": 8, "max_num_seqs": 2, "tensor_parallel_size": 2, "gpu_memory_utilization": 0.5}
PARAMS = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=1)


@dataclass(frozen=True)
class WrongExperts(XlaBackend):
    name = "gpu"

    def linear(self, *arguments):
        return super().linear(*arguments)

    def grouped_linear(self, *arguments):
        return -super().grouped_linear(*arguments)


@pytest.fixture
def folder(tmp_path):
    return cases.write_tiny(tmp_path, "mixtral")


def pass_for_gpus(monkeypatch):
    monkeypatch.setattr(Memory, "of", lambda devices: Memory("a card", CARD, 0))
    monkeypatch.setattr(start, "choose_backend", lambda *_: WrongExperts())


def test_a_wrong_kernel_is_replaced_and_the_pool_takes_what_the_step_leaves(folder, monkeypatch, caplog):
    with LLM(folder, kernel_backend="xla", **SETTINGS) as llm:
        expected = answer(complete(llm, [[1, 2, 3]], PARAMS)[0])
    pass_for_gpus(monkeypatch)
    with LLM(folder, **SETTINGS) as llm:
        assert "XLA will run grouped_linear instead" in caplog.text and "run linear" not in caplog.text
        assert answer(complete(llm, [[1, 2, 3]], PARAMS)[0]) == expected
        runner = llm._instance.runner
        held = sum(array.nbytes for array in jax.tree.leaves(runner.pools)) // 2
        held += sum(array.addressable_data(0).nbytes for array in runner.weights)
        temporaries = [step.memory_analysis().temp_size_in_bytes for step in runner.programs.executables.values()]
        assert 0.4 * CARD < held < 0.5 * CARD - max(temporaries)


def test_a_named_back_end_with_a_wrong_kernel_does_not_start(folder, monkeypatch):
    pass_for_gpus(monkeypatch)
    with pytest.raises(ValueError, match="grouped_linear failed its self-check"):
        LLM(folder, kernel_backend="gpu", **SETTINGS)
