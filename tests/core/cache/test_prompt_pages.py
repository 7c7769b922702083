"""Pages that wait for a transfer, in the real scheduler's pool."""

from random import Random

import pytest

from jax_engine.core.cache.prompt_pages import NoRoomError, PromptPages, Reservations
from tests.core.fake import PAGE, Rig, numbers


def pages_of(rig, prompt, **options):
    return PromptPages(rig.request(prompt, **options)[0], rig.cache)


def fill(rig, pages):
    """Writes what a prefill worker would have computed."""
    prompt = list(pages.request.prompt)

    def write_window(ids, _):
        for id, index in zip(ids, pages.needed["window"], strict=True):
            rig.runner.window_pool[id] = {offset: prompt[: index * PAGE + offset + 1] for offset in range(PAGE)}

    def write_snapshot(ids, _):
        rig.runner.states.update(dict.fromkeys(ids, tuple(prompt[: pages.count * PAGE])))

    writers = {"full": rig.runner.pool.__setitem__, "window": write_window, "recurrent": write_snapshot}
    for group, indices in pages.needed.items():
        pages.fill(group, indices, writers[group])


def test_a_prefill_worker_has_all_that_a_decode_worker_needs_to_resume_at_the_prompts_end(groups):
    prompt = numbers(0, 10 * PAGE + 2)
    prefill, decode = Rig(groups=groups, budget=8, spare=0), Rig(groups=groups, budget=8, spare=0)
    prefill.cached(prompt, max_tokens=1)
    assert pages_of(prefill, prompt).claim() == {}
    pages = pages_of(decode, prompt)
    wanted = {"full": range(10), "window": range(8, 10), "recurrent": range(9, 10)}
    lacking = {group: indices for group, indices in wanted.items() if group in f"full {groups}"}
    assert Reservations(decode.scheduler).expect([pages]) == [lacking]
    fill(decode, pages)
    assert decode.cached(prompt) == 10 * PAGE


def test_prompt_waits_for_room_in_every_group():
    rig = Rig(groups="recurrent", spare=0)
    reservations = Reservations(rig.scheduler)
    first, second = ([pages_of(rig, numbers(start, 9))] for start in (0, 1))
    assert reservations.expect(first) and reservations.expect(second) is None
    reservations.forget(first)
    assert reservations.expect(second)


def test_claimed_pages_outlast_newer_ones_until_the_last_claim_ends():
    rig = Rig(pages=8)
    prompt = numbers(0, 9)
    first, second = pages_of(rig, prompt), pages_of(rig, prompt)
    fill(rig, first)
    second.claim()
    for claimant, left in [(first, 2), (second, 0)]:
        claimant.release()
        for start in (1, 2, 4):
            rig.cached(numbers(start, 13))
        assert len(first.find("full", range(2))) == left


def test_claims_on_the_whole_pool_starve_no_request_and_give_up_their_end_first():
    rig = Rig(pages=8)
    pages = pages_of(rig, numbers(0, 29))
    fill(rig, pages)
    assert rig.cached(numbers(1, 7)) == 0
    assert len(pages.find("full", range(pages.count))) == 5
    assert rig.cached(numbers(2, 26)) == 0


def test_failed_write_caches_nothing():
    rig = Rig()
    with pytest.raises(ZeroDivisionError):
        pages_of(rig, numbers(0, 9)).fill("full", range(2), lambda *_: 1 / 0)
    assert rig.cached(numbers(0, 9)) == 0


def test_prompt_waits_for_room_only_behind_its_own_tenant():
    rig = Rig(pages=8)
    reservations = Reservations(rig.scheduler)
    first, second = ([pages_of(rig, numbers(start, 17))] for start in (0, 1))
    assert (reservations.expect(first), reservations.expect(second)) == ([{"full": range(4)}], None)
    with pytest.raises(NoRoomError):
        reservations.expect(first + second)
    reservations.forget(first)
    rig.add(numbers(2, 17))
    rig.step()
    assert reservations.expect(second) is None
    with pytest.raises(NoRoomError):
        reservations.expect([pages_of(rig, numbers(1, 17), tenant="other")])
    rig.finish()
    assert reservations.expect(second) == [{"full": range(4)}]


@pytest.mark.parametrize("drafts", [False, True])
def test_pages_that_arrive_between_any_two_steps_change_no_answer(drafts, groups):
    random = Random(0)
    rig = Rig(pages=12, seqs=3, budget=7, length=28, overlap=True, groups=groups, spare=3)
    claimants = []
    if drafts:
        rig.draft_model()
    for _ in range(300):
        prompt = numbers(random.randrange(6), random.choice([5, 9, 17]))
        pages = pages_of(rig, prompt)
        if all(len(pages.needed[group.name]) <= group.pool.available for group in rig.cache.groups):
            fill(rig, pages)
            claimants.append(pages)
        if len(rig.loop.groups) < 4:
            rig.add(prompt, repetition_penalty=1.5)
        if len(claimants) > 3:
            claimants.pop(random.randrange(3)).release()
        if random.random() < 0.03:
            rig.cache.flush("")
        rig.step(random.randrange(1, 3))
    rig.finish()
    assert sum(rig.answers(id)[0].cached_tokens for id in rig.submitted)
