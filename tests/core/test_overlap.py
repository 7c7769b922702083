"""Launching a step before the last is read. `Rig.finish` compares every answer with its solo run."""

import pytest

from tests.core.fake import EOS, Rig, numbers


def test_each_forward_is_launched_before_the_step_before_it_is_read(groups):
    rig = Rig(overlap=True, groups=groups)
    rig.add([1, 2], max_tokens=3, repetition_penalty=2, min_tokens=2, ignore_eos=False, allowed_token_ids=[1, 2, 3])
    rig.finish()
    assert " ".join(f"{call}{step}" for call, step in rig.runner.calls) == (
        "launch0 sample0 launch1 read0 sample1 launch2 read1 sample2 read2"
    )
    assert [plan.carry_slots.tolist() for plan in rig.runner.plans] == [[0], [1], [1]]


def test_a_carried_token_follows_its_sequence_when_the_one_before_it_ends(groups):
    rig = Rig(overlap=True, groups=groups)
    for tokens in (2, 3, 5):
        rig.add([tokens], max_tokens=tokens)
    rig.finish()
    assert [plan.carry_slots.tolist() for plan in rig.runner.plans[1:]] == [[1, 2, 3], [2, 3], [2], [1]]


def test_the_extra_step_of_a_request_that_stopped_does_not_harm_the_next_holder_of_its_pages(groups):
    rig = Rig(pages=3, seqs=1, overlap=True, groups=groups)
    stopped = rig.add(numbers(0, 7), allowed_token_ids=[EOS], ignore_eos=False, max_tokens=4)
    rig.add(numbers(1, 8), max_tokens=4)
    rig.finish()
    assert rig.answers(stopped)[0].token_ids == [EOS]
    assert rig.runner.plans[1].positions.tolist() == [7]


@pytest.mark.parametrize("steps", range(1, 7))
def test_an_abort_between_a_launch_and_its_read_changes_no_other_answer(steps, groups):
    rig = Rig(pages=9, budget=6, overlap=True, groups=groups)
    id = rig.add(numbers(0, 10), n=2, max_tokens=9)
    rig.add([1], max_tokens=12)
    rig.step(steps)
    rig.abort(id)
    rig.add(numbers(0, 10), max_tokens=9)
    rig.finish(cut_short=[id])


def test_a_preemption_waits_for_the_step_in_flight(groups):
    rig = Rig(pages=10, overlap=True, groups=groups)
    for seed in range(3):
        rig.add(numbers(seed, 3), seed=seed, max_tokens=30, logprobs=1)
    rig.finish()
    assert rig.scheduler.preemptions >= 2
