"""Which buckets there are, and how much of a step is padding."""

from random import Random

import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.core.limits import Limits
from jax_engine.runner.buckets import choose_buckets
from tests.answers import complete, dense_logits
from tests.core.fake import Rig, numbers


def buckets_for(budget=4096, max_num_seqs=128, platform="gpu", padding_is_free=False):
    return choose_buckets(Limits(1, None, 2**17, max_num_seqs, budget, 0, 16, 1), platform, padding_is_free)


def worst_padding(buckets, sizes):
    """As a fraction of the live tokens, among steps of more than 256."""
    return max((buckets.holding(size) / size - 1 for size in sizes if size > 256), default=0)


@pytest.mark.parametrize(("platform", "padding_is_free"), [("gpu", False), ("cpu", False), ("cpu", True)])
@pytest.mark.parametrize("budget", [1, 7, 33, 300, 512, 1000, 4096, 8192])
def test_the_buckets_are_few_and_cover_every_step(budget, platform, padding_is_free):
    buckets = buckets_for(budget, 128, platform, padding_is_free)
    assert len(buckets.sizes) <= 11  # the powers of two from 8 to 8,192
    assert all(size % 8 == 0 for size in buckets.sizes) and buckets.sizes == tuple(sorted(set(buckets.sizes)))
    assert all(buckets.holding(tokens) >= tokens for tokens in range(1, budget + 1))


def test_the_native_kernels_have_two_buckets_and_no_step_is_cut():
    buckets = buckets_for(512, 1024, "cpu", padding_is_free=True)
    assert buckets.sizes == (32, 512) and all(buckets.fitting(tokens) == tokens for tokens in range(513))


@pytest.mark.parametrize("max_num_seqs", [1, 128, 256, 300, 1024, 2**14])
@pytest.mark.parametrize("budget", [257, 300, 3000, 4096, 2**14])
def test_a_step_that_is_cut_to_fit_has_at_most_15_percent_of_padding_and_a_token_for_each_sequence(
    budget, max_num_seqs
):
    buckets = buckets_for(budget, max_num_seqs)
    sizes = [buckets.fitting(tokens) for tokens in range(budget + 1)]
    assert worst_padding(buckets, sizes) <= 0.15
    assert all(min(tokens, max(max_num_seqs, 256)) <= size <= tokens for tokens, size in enumerate(sizes))
    assert sizes == sorted(sizes) and sizes[-1] == budget


@pytest.mark.parametrize("overlap", [False, True])
def test_the_steps_that_several_tenants_really_run_have_at_most_15_percent_of_padding(overlap):
    def run(**options):
        random = Random(0)
        rig = Rig(pages=4096, seqs=8, budget=4096, length=4200, overlap=overlap, **options)
        for start in range(12):
            rig.add(numbers(start, random.choice([257, 600, 1025, 2049]) + start), tenant=str(start % 3))
            rig.step(random.randrange(3))
        rig.finish()
        return [len(plan.tokens) for plan in rig.runner.plans]

    buckets = buckets_for(max_num_seqs=8)
    whole, cut = run(), run(fit=buckets.fitting)
    assert worst_padding(buckets, cut) <= 0.15 < 0.9 < worst_padding(buckets, whole)
    assert sum(cut) == sum(whole)


def test_drafts_do_not_spill_into_a_bucket_that_they_would_leave_empty():
    buckets = buckets_for(max_num_seqs=80)
    rig = Rig(pages=1024, seqs=80, budget=4096, length=32, fit=buckets.fitting).draft_model(seconds=lambda _: 0)
    for start in range(80):
        rig.add([start % 30], max_tokens=12)
    rig.finish()
    assert max(len(plan.tokens) for plan in rig.runner.plans) == 256  # Three drafts each would make 320.


@pytest.mark.usefixtures("quick_compilation")
def test_an_engine_cuts_a_prompt_and_gives_its_logprobs_in_a_bucket_that_its_tile_does_not_divide(
    tiny_folder, monkeypatch
):
    monkeypatch.setattr(
        "jax_engine.runner.programs.choose_buckets", lambda limits, _, free: choose_buckets(limits, "gpu", free)
    )
    prompt = Random(0).choices(range(256), k=640)
    with LLM(tiny_folder, kernel_backend="xla", dtype="float32", max_num_batched_tokens=352, max_num_seqs=1) as llm:
        (result,) = complete(llm, [prompt], SamplingParams(max_tokens=1, prompt_logprobs=1))
        forwards = {key[1] for key in llm._instance.runner.programs.executables if key[0] == "forward"}
    assert forwards == {352, 256, 32}
    best = [min(logprobs, key=lambda token: logprobs[token].rank) for logprobs in result.prompt_logprobs[1:]]
    assert best == dense_logits(tiny_folder, prompt)[:-1].argmax(-1).tolist()
