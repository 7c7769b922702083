import subprocess
import sys

import pytest

from jax_engine import LLM, SamplingParams
from tests.answers import complete

PEAK = """
import sys
from jax_engine import LLM, SamplingParams
LLM(sys.argv[1], kv_cache_tokens=1024).generate("word " * 600, SamplingParams(max_tokens=4))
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


@pytest.mark.downloads
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_weights_are_in_memory_once():
    weights = 723_674_912
    command = [sys.executable, "-c", PEAK, "HuggingFaceTB/SmolLM2-360M-Instruct"]
    peak = 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert weights < peak < 2 * weights
