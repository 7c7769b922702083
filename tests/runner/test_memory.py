import subprocess
import sys
from types import SimpleNamespace

import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.core.config import EngineConfig
from jax_engine.runner.memory import Memory, Needs, size_pool
from tests.answers import complete
from tests.oracle.cases import REAL

PEAK = """
import sys
from jax_engine import LLM, SamplingParams
LLM(sys.argv[1], revision=sys.argv[2], kv_cache_tokens=1024).generate("word " * 600, SamplingParams(max_tokens=4))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def test_an_unset_max_model_len_shrinks_to_the_pool_and_a_request_can_fill_it(tiny_folder, caplog):
    with LLM(tiny_folder, kv_cache_tokens=48) as llm:
        assert llm.config.max_model_len == 48
        assert "max_model_len is 48" in caplog.text
        (result,) = complete(llm, [[1] * 5], SamplingParams(max_tokens=None, ignore_eos=True))
        assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (43, "length")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 1008, "kv_cache_tokens": 800}, "max_model_len 1008 does not fit in kv_cache_tokens 800"),
        ({"max_model_len": 1025}, "max_position_embeddings, 1024"),
        ({"kv_cache_tokens": 2**31 - 1}, "do not fit .* lower kv_cache_tokens"),
        ({"tensor_parallel_size": 3}, r"tensor_parallel_size 3 .* \[1, 2\]"),
    ],
)
def test_impossible_settings_are_refused_at_start_up(tiny_folder, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, **settings)


GIB = 2**30


def card(total, used):
    stats = {"bytes_limit": total * GIB, "bytes_in_use": used * GIB}
    return SimpleNamespace(platform="gpu", device_kind="H100", memory_stats=lambda: stats)


def test_a_gpus_pool_is_its_share_of_the_fullest_card_less_the_weights_and_the_step():
    memory, needs = Memory.of([card(80, 1), card(80, 10)]), Needs(weights=16 * GIB, page=GIB // 512, step=2 * GIB)
    pages, length = size_pool(EngineConfig("m", gpu_memory_utilization=0.5), 131072, needs, memory)
    assert (pages, length) == ((40 - 10 - 16 - 2) * 512 - 1, 12 * 512 * 16 - 16)


def test_a_model_that_cannot_fit_is_refused_with_the_numbers_and_what_would_help():
    needs = Needs(weights=76 * GIB, page=GIB // 512, step=3 * GIB)
    numbers = r"76.00 GiB of weights, 0.12 GiB for .* 1024 tokens, 3.00 GiB for the step, 1.00 GiB already .* 80.00 GiB"
    with pytest.raises(ValueError, match=f"{numbers} .*max_num_batched_tokens.*quantization.*tensor_parallel_size"):
        size_pool(EngineConfig("m"), 131072, needs, Memory.of([card(80, 1)]))


@pytest.mark.downloads
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_weights_are_in_memory_once():
    weights = 723_674_912
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    command = [sys.executable, "-c", PEAK, name, REAL[name]]
    peak = 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert weights < peak < 2 * weights
