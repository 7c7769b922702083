import gc
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.core.config import EngineConfig
from jax_engine.core.limits import smallest_groups
from jax_engine.runner.memory import Memory, MemoryNeeds, size_cache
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


def test_a_gpus_pool_is_its_fraction_of_the_fullest_card_less_the_weights_and_the_step():
    memory = Memory.of([card(80, 1), card(80, 10)])
    needs = MemoryNeeds(weights=16 * GIB, page=GIB // 512, step=2 * GIB)
    pages, length, *_ = size_cache(EngineConfig("m", gpu_memory_utilization=0.5), 131072, needs, memory)
    room = (40 - 10 - 16 - 2) * 512 - 1
    assert room * 63 / 64 < pages <= room and length == pages * 16


def test_a_few_more_arrays_on_the_card_leave_the_pool_and_so_the_programs_as_they_were():
    needs = MemoryNeeds(weights=16 * GIB, page=GIB // 512)
    config = EngineConfig("m")
    pools = {size_cache(config, 8192, needs, Memory("H100", 80 * GIB, taken * 2**20)) for taken in range(1, 100)}
    assert len(pools) == 1


class Accelerator:
    """A CPU device that reports these statistics."""

    platform, device_kind = "gpu", "H100"

    def __init__(self, stats):
        self._device = jax.devices()[-1]
        self.client = self._device.client
        self.memory_stats = lambda: stats

    def __hash__(self):
        return hash(self._device)

    def __eq__(self, other):
        return other is self._device


@pytest.mark.parametrize("stats", [None, {}, {"bytes_in_use": 0}, {"bytes_limit": -1, "bytes_in_use": 0}])
def test_a_card_that_reports_no_limit_needs_kv_cache_tokens(stats):
    memory = Memory.of([Accelerator(stats)])
    needs = MemoryNeeds(weights=16 * GIB, page=GIB // 512, step=GIB)
    assert size_cache(EngineConfig("m", kv_cache_tokens=1600), 8192, needs, memory) == (100, 1600, 0, 0)
    with pytest.raises(ValueError, match=r"does not report .* H100.* set kv_cache_tokens"):
        size_cache(EngineConfig("m"), 8192, needs, memory)


def test_the_live_arrays_stand_in_for_a_card_that_does_not_report_its_use():
    gc.collect()
    device = Accelerator({"bytes_limit": GIB})
    before = Memory.of([device])
    arrays = [jax.device_put(np.zeros(1000, np.int32), holder) for holder in (jax.devices()[0], jax.devices()[-1])]
    assert Memory.of([device]) == Memory("H100", GIB, before.taken + arrays[-1].nbytes)


def test_a_model_that_cannot_fit_is_refused_with_the_numbers_and_what_would_help():
    needs = MemoryNeeds(weights=76 * GIB, page=GIB // 512, step=3 * GIB)
    numbers = r"76.00 GiB of weights, 0.12 GiB for .* 1024 tokens, 3.00 GiB for the step, 1.00 GiB already .* 80.00 GiB"
    with pytest.raises(ValueError, match=f"{numbers} .*max_num_batched_tokens.*quantization.*tensor_parallel_size"):
        size_cache(EngineConfig("m"), 131072, needs, Memory.of([card(80, 1)]))


@pytest.mark.downloads
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_weights_are_in_memory_once():
    weights = 723_674_912
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    command = [sys.executable, "-c", PEAK, name, REAL[name]]
    peak = 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert weights < peak < 2 * weights


# Gemma 4 31B's 10 full layers and 50 of window 1024, gpt-oss-120b's 18 and 18 of window 128, and Qwen3.5 27B.
GEMMA = MemoryNeeds(weights=0, page=10 * 16 * 8192, window_page=50 * 16 * 16384, window=1024)
GPT_OSS = MemoryNeeds(weights=0, page=18 * 16 * 2048, window_page=18 * 16 * 2048, window=128)
QWEN = MemoryNeeds(weights=0, page=16 * 16 * 4096, state_slot=150 * 2**20)


def cache_bytes(sizes, needs):
    return sizes.pages * needs.page + needs.bytes_of(sizes)


@pytest.mark.parametrize(("needs", "short"), [(GEMMA, 4), (GPT_OSS, 2)])
@pytest.mark.parametrize("is_alone", [True, False])
def test_one_long_sequence_needs_little_more_than_its_windows(needs, short, is_alone):
    """It gets no more if it is alone, or if the memory is too short for every layer to keep every page."""
    settings = {"kv_cache_tokens": 32768, "max_num_seqs": 1} if is_alone else {}
    config = EngineConfig("m", max_model_len=32768, **settings)
    sizes = size_cache(config, 131072, needs, Memory("cpu", (512 if is_alone else short) * GIB, 0))
    assert cache_bytes(sizes, needs) < 1.15 * (32768 * needs.page + needs.window * needs.window_page) / 16
    assert sizes.window_pages >= smallest_groups(32768, needs.window, 16, 512, overlap=True).window_pages


@pytest.mark.parametrize("needs", [GPT_OSS, QWEN])
def test_the_default_fills_the_budget_and_serves_both_long_and_many_sequences(needs):
    sizes = size_cache(EngineConfig("m", gpu_memory_utilization=0.5), 262144, needs, Memory("H100", 80 * GIB, 0))
    assert 38 * GIB < cache_bytes(sizes, needs) <= 40 * GIB
    assert sizes.pages * needs.page > 19 * GIB
    assert max(sizes.window_pages * 16 // 128, sizes.state_slots) >= 128


def test_a_model_with_only_window_layers_holds_all_of_kv_cache_tokens():
    needs = MemoryNeeds(weights=0, page=64, window_page=2**21, window=4096)
    sizes = size_cache(EngineConfig("m", kv_cache_tokens=80000), 32768, needs, Memory("cpu", 64 * GIB, 0))
    assert sizes == (5000, 32768, 5000, 0)


MISTRAL_7B = MemoryNeeds(weights=14 * GIB, page=64, window_page=32 * 16 * 4096, window=4096)
GEMMA_3_4B = MemoryNeeds(weights=8 * GIB, page=64 + 5 * 16 * 4096, window_page=29 * 16 * 4096, window=1024)


@pytest.mark.parametrize("needs", [MISTRAL_7B, GEMMA_3_4B])
@pytest.mark.parametrize("memory", [Memory("cpu", 24 * GIB, 0), Memory("L4", 24 * GIB, 0), Memory("H100", 60 * GIB, 0)])
@pytest.mark.parametrize("settings", [{}, {"max_model_len": 32768}, {"kv_cache_tokens": 65536}, {"max_num_seqs": 4}])
def test_window_groups_run_as_many_and_as_long_sequences_as_keeping_every_page_would(needs, memory, settings):
    config = EngineConfig("m", **settings)
    undivided = size_cache(config, 131072, MemoryNeeds(needs.weights, needs.page + needs.window_page), memory)
    sizes = size_cache(config, 131072, needs, memory)
    assert sizes.max_model_len >= undivided.max_model_len
    assert cache_bytes(sizes, needs) < 1.03 * undivided.pages * (needs.page + needs.window_page)
    for pages in (4, 64, 256, 1024):  # of each sequence, which also leaves a page of headroom in each pool
        in_window = min(pages, needs.window // 16 + 1)
        running = min(sizes.pages // (pages + 1), sizes.window_pages // (in_window + 1))
        assert running >= min(undivided.pages // (pages + 1), config.max_num_seqs)


def test_a_max_model_len_that_takes_a_cpus_whole_budget_leaves_the_state_slots_as_they_were():
    memory = Memory("cpu", 24 * GIB, 0)
    default, longest = (size_cache(EngineConfig("m", max_model_len=n), 131072, QWEN, memory) for n in (None, 131072))
    assert longest.state_slots == default.state_slots > 3


@pytest.mark.parametrize("kind", ["cpu", "a card"])
@pytest.mark.parametrize("length", [None, 256])
@pytest.mark.parametrize("groups", [{}, {"window": 128, "window_page": 5000}, {"state_slot": 20_000}])
def test_kv_cache_memory_bytes_is_nearly_filled_and_never_passed(kind, length, groups):
    needs = MemoryNeeds(weights=2**20, page=1000, step=2**20, **groups)
    for size in (2**18, 2**21, 2**26):
        config = EngineConfig("m", kv_cache_memory_bytes=size, max_model_len=length, max_num_batched_tokens=64)
        pages, _, window_pages, slots = size_cache(config, 2**15, needs, Memory(kind, 2**30, 0))
        taken = (pages + 1) * needs.page + (window_pages + 1) * needs.window_page + (slots + 1) * needs.state_slot
        assert 0.8 * size < taken <= size


@pytest.mark.parametrize(("size", "message"), [("10k", "is less than the 17000"), ("2G", "does not fit")])
def test_kv_cache_memory_bytes_that_cannot_be_kept_to_is_refused(size, message):
    config = EngineConfig("m", kv_cache_memory_bytes=size, max_model_len=256)
    with pytest.raises(ValueError, match=f"kv_cache_memory_bytes .* {message}"):
        size_cache(config, 2**15, MemoryNeeds(weights=2**20, page=1000), Memory("cpu", 2**30, 0))
