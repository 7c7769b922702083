"""What window and recurrent models hold and keep cached. `Rig.finish` compares every answer with its solo run."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from jax_engine.core.cache import recurrent
from jax_engine.core.cache.kv_cache import KVCache
from jax_engine.core.cache.recurrent import RecurrentGroup
from jax_engine.core.cache.window import WindowGroup
from jax_engine.core.plan import PlanEdits, StepPlan
from tests.core.fake import GROUPS, PAGE, WINDOW, Rig, SlowSteps, Steps, logprob, numbers

HYBRID = "window and recurrent"
both_ways = pytest.mark.parametrize("overlap", [False, True])
new_groups = pytest.mark.parametrize("groups", GROUPS[1:])


def answer(rig, prompt, **options):
    id = rig.add(prompt, **options)
    rig.finish()
    return rig.answers(id)[0].token_ids


def cached_count(group):
    return sum(page in group.pool.cache for page in range(1, group.pool.size + 1))


@both_ways
@pytest.mark.parametrize("window", [1, PAGE, PAGE + 1, 5 * PAGE + 2])
@pytest.mark.parametrize("budget", [1, 7, 16])
def test_a_long_sequence_runs_in_whole_chunks_in_the_smallest_pools(window, budget, overlap):
    rig = Rig(pages=40, budget=budget, groups=HYBRID, window=window, spare=0, overlap=overlap)
    assert rig.limits.window_pages * PAGE < max(window, budget * overlap) + budget + 3 * PAGE
    answer(rig, numbers(0, 7 * 16), max_tokens=30)
    assert [len(plan.tokens) for plan in rig.runner.plans] == [budget] * (7 * 16 // budget) + [1] * 29
    assert rig.scheduler.preemptions == 0


@pytest.mark.parametrize("size", ["window_pages", "state_slots"])
def test_a_pool_below_its_least_size_is_refused(size):
    limits = Rig(groups=HYBRID, spare=0).limits
    with pytest.raises(ValueError, match=size.replace("_", " ")):
        KVCache(replace(limits, **{size: getattr(limits, size) - 1}), overlap=False)


@both_ways
def test_a_decoding_sequence_holds_only_its_window_and_one_state(overlap):
    rig = Rig(pages=64, budget=8, groups=HYBRID, overlap=overlap)
    rig.add(numbers(0, 100), max_tokens=50)
    rig.step(14)
    _, window, states = rig.cache.groups
    for _ in range(40):
        rig.step()
        (sequence,) = rig.scheduler.running
        assert len(window.held(sequence)) == -(-(WINDOW - 1) // PAGE) + 1
        assert len(states.held(sequence)) == 1 + (sequence.computed % PAGE == 1)  # A snapshot is on its way.
    rig.finish()


def test_usage_is_that_of_the_fullest_group():
    rig = Rig(pages=100, groups="recurrent", spare=1)
    rig.add([1])
    rig.step()
    assert rig.cache.usage == 1 / 4


@both_ways
@new_groups
@pytest.mark.parametrize("length", range(100, 100 + PAGE))
@pytest.mark.parametrize("template", ["keeps", "drops", "rewrites", "also drops the prompt's end"])
def test_the_next_turn_computes_at_most_its_new_tokens_and_two_pages(template, length, groups, overlap):
    rig = Rig(pages=64, budget=16, groups=groups, spare=4, overlap=overlap)
    prompt = numbers(0, length)
    reply = answer(rig, prompt, max_tokens=21)
    kept = {"keeps": prompt + reply, "also drops the prompt's end": prompt[: -PAGE // 2]}.get(template, prompt)
    new = (reply[9:] if template == "rewrites" else []) + [1] * 5
    assert rig.cached(kept + new) >= len(kept) - 2 * PAGE


@new_groups
def test_every_turn_of_a_conversation_hits_while_others_pass_through_the_pools(groups):
    rig = Rig(pages=200, budget=8, groups=groups, spare=10, overlap=True)
    history = numbers(0, 30)
    for turn in range(5):
        history += answer(rig, history, max_tokens=14)
        answer(rig, numbers(turn + 1, 90), max_tokens=40)
        assert rig.cached([*history, 1], max_tokens=1) >= len(history) - PAGE
        history += numbers(turn, 9)


@both_ways
@new_groups
def test_a_shared_system_prompt_is_hit_once_a_second_request_has_shown_where_it_ends(groups, overlap):
    rig = Rig(pages=200, budget=8, groups=groups, spare=6, overlap=overlap)
    system = numbers(0, 20 * PAGE + 1)
    hits = [rig.cached(system + [user] * 40) for user in range(10, 15)]
    assert hits[1] < 20 * PAGE and hits[2:] == [20 * PAGE] * 3


def test_a_shared_snapshot_survives_a_load_that_wants_every_slot():
    rig = Rig(pages=400, seqs=16, groups="recurrent", spare=3, overlap=True)
    system = numbers(0, 10 * PAGE)
    ids = [rig.add(system + [user] * 9, max_tokens=10 + user) for user in range(30)]
    rig.finish()
    assert [rig.answers(id)[0].cached_tokens for id in ids[12:]] == [10 * PAGE] * 18


@both_ways
@pytest.mark.parametrize("constraint", [None, SlowSteps])
def test_more_choices_than_slots_share_one_prefill(constraint, overlap):
    rig = Rig(pages=64, groups="recurrent", spare=2, scope="off", overlap=overlap)
    rig.add(numbers(0, 10 * PAGE + 1), constraint, n=9, max_tokens=12)
    rig.finish()
    assert sum(plan.positions.min() < 10 * PAGE for plan in rig.runner.plans) == 1


def test_passed_window_pages_serve_any_prefix_while_there_is_room():
    rig = Rig(pages=64, budget=8, groups="window")
    prompt = numbers(0, 30 * PAGE)
    rig.cached(prompt)
    assert [rig.cached([*prompt[: pages * PAGE], 1]) for pages in (1, 7, 19)] == [PAGE, 7 * PAGE, 19 * PAGE]


def test_a_hit_is_the_longest_prefix_from_which_every_group_can_resume(monkeypatch):
    monkeypatch.setattr(recurrent, "SNAPSHOT_INTERVAL", 5 * PAGE)
    prompt = numbers(0, 30 * PAGE)
    for lost_window_page, hit in [(0, 20), (20, 20), (19, 15), (18, 15), (17, 20)]:
        rig = Rig(pages=64, groups=HYBRID)
        rig.cached(prompt)
        pool = rig.cache.groups[1].pool
        end = prompt[: (lost_window_page + 1) * PAGE]
        (page,) = (page for page, contexts in rig.runner.window_pool.items() if contexts.get(PAGE - 1) == end)
        pool.discard(page)
        assert rig.cached([*prompt[: 23 * PAGE], 1]) == hit * PAGE


def test_a_long_answer_keeps_one_rolling_snapshot():
    rig = Rig(groups="recurrent")
    answer(rig, numbers(0, 2 * PAGE + 3), max_tokens=80)
    assert cached_count(rig.cache.groups[1]) == 2  # That one, and the prompt's.


def test_a_request_that_shares_nothing_takes_no_snapshot():
    rig = Rig(groups="recurrent", scope="off")
    answer(rig, numbers(0, 30), max_tokens=20)
    assert len({slot for plan in rig.runner.plans for slot in plan.state_writes.tolist()} - {0}) == 1


def test_a_flush_empties_every_group():
    rig = Rig(groups=HYBRID)
    rig.cached(numbers(0, 30), tenant="a")
    assert all(map(cached_count, rig.cache.groups))
    rig.cache.flush("a")
    assert not any(map(cached_count, rig.cache.groups))


@both_ways
@pytest.mark.parametrize("steps", range(1, 12))
def test_snapshots_and_drafts_cause_no_preemption(steps, overlap):
    """Four sequences and the slot of headroom take the whole pool."""
    rig = Rig(pages=99, budget=16, groups="recurrent", spare=2, overlap=overlap)
    for start in range(3):
        rig.add(numbers(start, 9 + start), Steps, tenant="a", max_tokens=30)
    rig.step(steps)
    late = rig.add([1], tenant="b")
    rig.step(2 + 2 * overlap)
    assert rig.updates[late]
    rig.finish()
    assert rig.scheduler.preemptions == 0


@both_ways
@new_groups
def test_a_flood_that_takes_a_whole_group_delays_another_tenant_by_a_few_steps(groups, overlap):
    rig = Rig(pages=400, seqs=32, budget=32, length=60, groups=groups, spare=4, overlap=overlap)
    flood = [rig.add(numbers(seed, 9), tenant="flood", max_tokens=40) for seed in range(40)]
    rig.step(6)
    assert rig.scheduler.waiting and rig.cache.full.pool.available > 300
    other = rig.add(numbers(1, 20), tenant="other")
    rig.step(3 + 2 * overlap)
    assert rig.updates[other]
    for id in flood[8:]:
        rig.abort(id)
    rig.finish(cut_short=flood[8:])


@both_ways
@new_groups
@pytest.mark.parametrize("tenant", ["stream", "large"])
def test_a_request_that_needs_most_of_a_group_is_not_starved_by_small_ones(tenant, groups, overlap):
    """Its long prompt takes all of the window pool, and its slow constraint two of the three slots."""
    rig = Rig(pages=400, budget=16, length=100, groups=groups, spare=0, scope="off", overlap=overlap)
    stream = [rig.add([seed], tenant="stream", max_tokens=5 + seed) for seed in range(3)]
    rig.step(3)
    large = rig.add(numbers(0, 80), SlowSteps, tenant=tenant, max_tokens=1)
    while not any(sequence.group.id == large for sequence in rig.scheduler.running):
        assert len(stream) < 25
        stream.append(rig.add([len(stream)], tenant="stream", max_tokens=7))
        rig.step()
    rig.finish()


def test_a_preempted_sequence_resumes_from_its_latest_boundary(groups):
    rig = Rig(groups=groups)
    rig.add(numbers(0, 9), max_tokens=30)
    rig.step(22)
    rig.scheduler._preempt(*rig.scheduler.running)
    rig.finish()
    assert rig.runner.plans[22].positions.tolist() == [28, 29, 30]


@pytest.mark.parametrize("spare", [0, 3, 9])
def test_drafts_go_as_far_as_slots_are_spare(spare):
    rig = Rig(groups="recurrent", spare=spare, scope="off").draft_model(max_drafts=9)
    answer(rig, [1], max_tokens=40)
    assert max(len(plan.tokens) for plan in rig.runner.plans) == -(-(spare + 2) // 2)


def test_consecutive_plans_for_one_sequence_score_it_in_the_smallest_pools(groups):
    rig = Rig(budget=7, groups=groups, spare=0)
    tokens = numbers(0, 70)
    for start, end in pairwise(range(0, 71, 7)):
        plan = StepPlan.of_one_sequence(tokens[start:end], start, rig.limits)
        plan.rows.options["wants_logprobs"] = plan.rows.options["is_given"] = True
        step = rig.runner(plan)
        step.sample(PlanEdits())
        assert step.read().logprobs.tolist() == [logprob(tokens[: at + 1], 0) for at in range(start, end)]


def give_back_a_page_too_soon(monkeypatch, rig):
    rig.cache.groups[1]._behind -= 1


def mix_up_the_states_of_drafts(monkeypatch, rig):
    add_to_plan = RecurrentGroup.add_to_plan

    def faulty(self, plan, chunks):
        plan = add_to_plan(self, plan, chunks)
        return replace(plan, state_writes=np.flip(plan.state_writes)) if chunks[0][0].drafts else plan

    monkeypatch.setattr(RecurrentGroup, "add_to_plan", faulty)


def cache_a_window_page_under_the_next_key(monkeypatch, rig):
    def faulty(self, sequence, indices):
        for index in indices:
            self._publish_page(sequence, index, self._tables[sequence].pages[index - 1])

    monkeypatch.setattr(WindowGroup, "publish", faulty)


@pytest.mark.parametrize(
    "plant", [give_back_a_page_too_soon, mix_up_the_states_of_drafts, cache_a_window_page_under_the_next_key]
)
def test_the_fake_runner_exposes_a_planted_fault(plant, monkeypatch):
    rig = Rig(groups=HYBRID).draft_model()
    plant(monkeypatch, rig)
    with pytest.raises(AssertionError, match="not the solo answer"):
        for _ in range(2):
            answer(rig, numbers(0, 3 * PAGE + 1), max_tokens=20)
