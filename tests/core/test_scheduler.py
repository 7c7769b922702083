"""Who runs when, and who gives way. `Rig.finish` compares every answer with its solo run and counts the pages."""

import tracemalloc
from collections import Counter

import pytest

from tests.core.fake import PAGE, Rig, numbers


def waiting(rig):
    return [sequence.group.id for queue in rig.scheduler.waiting.values() for sequence in queue]


def test_a_long_prompt_is_chunked_without_stalling_a_decode():
    rig = Rig(budget=8)
    decoding = rig.add([1], max_tokens=20)
    rig.step()
    rig.add(numbers(0, 30))
    rig.step(4)
    assert [len(plan.tokens) for plan in rig.runner.plans] == [1, 8, 8, 8, 8]
    assert len(rig.answers(decoding)[0].token_ids) == 5
    assert [len(plan.rows.tokens) for plan in rig.runner.plans] == [1] * 5
    rig.finish()


def test_priority_then_arrival_orders_one_tenants_requests():
    rig = Rig(seqs=1)
    ids = [rig.add([1], priority=priority) for priority in (5, 0, -3, 0)]
    rig.finish()
    assert [id for id, _ in rig.ended] == [ids[2], ids[1], ids[3], ids[0]]


def test_priority_does_not_jump_another_tenants_request():
    rig = Rig(seqs=1)
    first, pushy = rig.add([1], tenant="a", priority=9), rig.add([2], tenant="b", priority=-9)
    rig.finish()
    assert rig.ended == [(first, 0), (pushy, 0)]


def test_a_flood_from_one_tenant_leaves_a_place_for_another():
    rig = Rig(seqs=2)
    flood = [rig.add([1], tenant="a") for _ in range(5)]
    other = rig.add([2], tenant="b")
    rig.step()
    assert set(rig.updates) == {flood[0], other}
    rig.finish()


def step_until_preemption(rig):
    rig.step()
    while not rig.scheduler.preemptions:
        rig.step()


def test_preemption_takes_the_least_urgent_request_of_the_tenant_that_holds_most():
    rig = Rig(pages=14)
    least_urgent = rig.add(numbers(0, 13), tenant="big", priority=1, max_tokens=20)
    rig.add(numbers(1, 13), tenant="big", max_tokens=20)
    rig.add([2], tenant="small", priority=9, max_tokens=20)
    step_until_preemption(rig)
    assert waiting(rig) == [least_urgent]
    rig.finish()


def test_a_shared_page_counts_once_towards_what_a_tenant_holds():
    rig = Rig(pages=34, budget=128)
    rig.add(numbers(0, 33), tenant="sharing", n=4, max_tokens=20)
    alone = rig.add(numbers(1, 70), tenant="alone", max_tokens=20)
    step_until_preemption(rig)
    assert waiting(rig) == [alone]
    rig.finish()


@pytest.mark.parametrize("scope", ["key", "off"])
def test_seeds_penalties_masks_and_logprobs_survive_preemption(scope, groups):
    rig = Rig(pages=10, budget=5, scope=scope, groups=groups)
    for seed in range(3):
        options = {"presence_penalty": 1, "min_tokens": 25, "stop_token_ids": [3], "logprobs": 1, "prompt_logprobs": 1}
        rig.add(numbers(seed, 3), seed=seed, max_tokens=30, **options)
    rig.finish()
    assert rig.scheduler.preemptions >= 2


def test_a_prompt_preempted_part_way_has_each_prompt_logprob_once(groups):
    rig = Rig(pages=10, budget=2, scope="off", groups=groups)
    rig.add([1], max_tokens=30)
    id = rig.add(numbers(0, 30), prompt_logprobs=2)
    step_until_preemption(rig)
    assert waiting(rig) == [id] and rig.loop.groups[id].prompt_logprobs and not rig.updates[id]
    rig.finish()


@pytest.mark.parametrize("scope", ["key", "salt", "off"])
def test_choices_share_one_prefill(scope, groups):
    rig = Rig(scope=scope, groups=groups)
    id = rig.add(numbers(0, 10 * PAGE + 1), n=4, max_tokens=3)
    rig.finish()
    assert rig.computed == 10 * PAGE + 4 * 3
    assert len({tuple(answer.token_ids) for answer in rig.answers(id)}) == 4


def test_the_longest_requests_finish_in_a_pool_that_holds_just_one(groups):
    rig = Rig(pages=5, groups=groups)
    longest, growing = rig.add(numbers(0, 19), max_tokens=None), rig.add([1], n=3, max_tokens=10**9)
    rig.finish()
    assert [len(answer.token_ids) for id in (longest, growing) for answer in rig.answers(id)] == [1, 19, 19, 19]


def test_a_request_inherits_nothing_from_the_one_whose_place_it_takes():
    rig = Rig(seqs=2)
    rig.add([1], allowed_token_ids=[2, 3], logit_bias={2: 5}, repetition_penalty=2, max_tokens=2)
    rig.add([1], allowed_token_ids=[4, 5], max_tokens=12)
    plain = rig.add([1], max_tokens=8)
    rig.finish()
    assert set(rig.answers(plain)[0].token_ids) - {2, 3, 4, 5}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("limits", "length"),
    [({"seqs": 4, "pages": 99}, 2), ({"seqs": 99, "pages": 24}, 9), ({"pages": 99, "budget": 8}, 90)],
    ids=["all of max_num_seqs", "every page", "every token of the budget"],
)
def test_a_flood_that_takes_everything_delays_another_tenants_first_token_by_a_few_steps(limits, length, overlap):
    rig = Rig(**limits, overlap=overlap)
    flood = [rig.add(numbers(seed, length), tenant="flood", priority=-9, max_tokens=40) for seed in range(500)]
    rig.step(3)
    other = rig.add(numbers(1, 8), tenant="other")
    rig.step(2 + 2 * overlap)
    assert rig.updates[other]
    for id in flood[8:]:
        rig.abort(id)
    rig.finish(cut_short=flood[8:])


def test_tenants_share_a_steps_budget_evenly_and_none_of_it_is_lost():
    rig = Rig(pages=99, budget=21)
    for tenant, length in {"a": 99, "b": 3, "c": 99}.items():
        rig.add(numbers(0, length), tenant=tenant)
    rig.step()
    assert rig.runner.plans[0].starts.tolist() == [0, 3, 12, 21]
    rig.finish()


def test_a_request_that_waits_for_its_own_tenants_pages_holds_up_no_other_tenant():
    rig = Rig(pages=100, seqs=16, budget=256)
    for seed in range(2):
        rig.add(numbers(seed, 55 * PAGE), tenant="a", max_tokens=12)
    small = [rig.add([seed], tenant="b") for seed in range(6)]
    rig.step(2)
    assert all(rig.updates[id] for id in small)
    rig.finish()


def test_nobody_is_preempted_for_a_request_that_would_still_not_fit():
    rig = Rig(pages=100, budget=512)
    for seed, (tenant, pages) in enumerate([("a", 60), ("a", 4), ("b", 10)]):
        rig.add(numbers(seed, pages * PAGE), tenant=tenant)
    rig.step()
    rig.add(numbers(5, 30 * PAGE), tenant="b")
    rig.finish()
    assert rig.scheduler.preemptions == 0


def test_a_long_prompt_finishes_while_another_tenant_keeps_the_pool_full(groups):
    rig = Rig(pages=40, seqs=8, budget=10, scope="off", groups=groups)
    long = rig.add(numbers(0, 24 * PAGE), tenant="a", max_tokens=30)
    backlog = [rig.add([seed % 30], tenant="b", max_tokens=24) for seed in range(200)]
    rig.step(250)
    assert rig.reasons(long) == ["length"]
    for id in backlog:
        rig.abort(id)
    rig.finish(cut_short=backlog)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("tenants", ["123", "111", "122", "112"])
def test_small_requests_overtake_one_that_does_not_fit_and_never_delay_it(tenants, overlap, groups):
    rig = Rig(pages=100, seqs=32, budget=512, overlap=overlap, groups=groups)
    holder = rig.add(numbers(0, 50 * PAGE), tenant=tenants[0], max_tokens=20)
    rig.step()
    large = rig.add(numbers(1, 90 * PAGE), tenant=tenants[1], max_tokens=2)
    small = []
    while rig.reasons(holder) != ["length"]:
        small.append(rig.add([len(small)], tenant=tenants[2], max_tokens=40 if len(small) % 3 else 1))
        rig.step()
        assert len(small) > 12 or all(rig.updates[id] for id in small[: len(small) - overlap])
    assert not rig.updates[large]
    rig.step(1 + 2 * overlap)
    assert rig.updates[large]
    rig.finish()


def test_a_request_is_not_starved_by_streams_of_larger_and_smaller_ones():
    rig = Rig(pages=40, seqs=8, budget=16, scope="off")
    streams = [
        rig.add(numbers(seed, length), tenant=tenant, max_tokens=8)
        for seed in range(60)
        for tenant, length in [("large", 30 * PAGE), ("small", 3)]
    ]
    rig.step(5)
    medium = rig.add(numbers(0, 20 * PAGE), tenant="medium", max_tokens=8)
    rig.step(80)
    assert rig.reasons(medium) == ["length"]
    for id in streams:
        rig.abort(id)
    rig.finish(cut_short=streams)


def test_waiting_choices_and_requests_hold_no_copy_of_their_prompt():
    rig = Rig(pages=3000, seqs=2, budget=8192)
    request, _ = rig.request(numbers(0, 8000), n=300)
    tracemalloc.start()
    for id in range(300):
        rig.loop.add(id, request)
    rig.loop._start_choices(rig.loop.groups[0], 300)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(rig.scheduler.waiting[""]) == 599 and held < 599 * 8000 * 4 / 8


def test_a_step_looks_up_few_cached_pages_however_many_choices_start_or_wait(monkeypatch):
    rig = Rig(pages=1300, seqs=64, budget=64)
    lookups = Counter()
    prompt = numbers(0, 1024 * PAGE + 1)
    plans = rig.runner.plans
    find = rig.cache.full.pool.cache.find
    rig.cached(prompt, max_tokens=1)
    monkeypatch.setattr(rig.cache.full.pool.cache, "find", lambda *key: lookups.update([len(plans)]) or find(*key))
    choices = rig.add(prompt, n=60, max_tokens=99)
    rig.step(3)
    assert max(lookups.values()) == 1024
    rig.abort(choices)
    holder = rig.add(numbers(1, 150 * PAGE), max_tokens=99)
    rig.step(11)
    blocked = rig.add(prompt + numbers(2, 150 * PAGE))
    lookups.clear()
    rig.step(16)
    assert not rig.updates[blocked] and lookups.total() <= 8 * 1025
    rig.abort(holder)
    rig.abort(blocked)
    rig.finish(cut_short=[choices, holder, blocked])
