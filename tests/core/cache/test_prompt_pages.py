"""Pages that wait for a transfer, in the real scheduler's pool."""

from random import Random

import pytest

from jax_engine.core.cache.prompt_pages import NoRoomError, PromptPages, Reservations
from tests.core.fake import PAGE, Rig, numbers


def pages_of(rig, prompt, **options):
    return PromptPages(rig.request(prompt, **options)[0], PAGE, rig.scheduler.pool)


def fill(rig, pages):
    pages.fill(0, pages.count, rig.runner.pool.__setitem__)


def test_claimed_pages_outlast_newer_ones_until_the_last_claim_ends():
    rig = Rig(pages=8)
    prompt = numbers(0, 9)
    first, second = pages_of(rig, prompt), pages_of(rig, prompt)
    fill(rig, first)
    second.claim()
    for claimant, left in [(first, 2), (second, 0)]:
        claimant.let_go()
        for start in (1, 2, 4):
            rig.cached(numbers(start, 13))
        assert len(first.find(0, 2)) == left


def test_claims_on_the_whole_pool_starve_no_request_and_give_up_their_end_first():
    rig = Rig(pages=8)
    pages = pages_of(rig, numbers(0, 29))
    fill(rig, pages)
    assert rig.cached(numbers(1, 7)) == 0
    assert len(pages.find(0, pages.count)) == 5
    assert rig.cached(numbers(2, 26)) == 0


def test_failed_write_caches_nothing():
    rig = Rig()
    with pytest.raises(ZeroDivisionError):
        pages_of(rig, numbers(0, 9)).fill(0, 2, lambda *_: 1 / 0)
    assert rig.cached(numbers(0, 9)) == 0


def test_prompt_waits_for_room_only_behind_its_own_tenant():
    rig = Rig(pages=8)
    reservations = Reservations(rig.scheduler, 8)
    first, second = ([pages_of(rig, numbers(start, 17))] for start in (0, 1))
    assert (reservations.expect(first), reservations.expect(second)) == ([0], None)
    with pytest.raises(NoRoomError):
        reservations.expect(first + second)
    reservations.forget(first)
    rig.add(numbers(2, 17))
    rig.step()
    assert reservations.expect(second) is None
    with pytest.raises(NoRoomError):
        reservations.expect([pages_of(rig, numbers(1, 17), tenant="other")])
    rig.finish()
    assert reservations.expect(second) == [0]


@pytest.mark.parametrize("drafts", [False, True])
def test_pages_that_arrive_between_any_two_steps_change_no_answer(drafts):
    random = Random(0)
    rig = Rig(pages=12, seqs=3, budget=7, length=28, overlap=True)
    claimants = []
    if drafts:
        rig.draft_model()
    for _ in range(300):
        prompt = numbers(random.randrange(6), random.choice([5, 9, 17]))
        pages = pages_of(rig, prompt)
        if pages.count <= rig.scheduler.pool.available:
            fill(rig, pages)
            claimants.append(pages)
        if len(rig.loop.jobs) < 4:
            rig.add(prompt, repetition_penalty=1.5)
        if len(claimants) > 3:
            claimants.pop(random.randrange(3)).let_go()
        if random.random() < 0.03:
            rig.scheduler.pool.flush("")
        rig.step(random.randrange(1, 3))
    rig.finish()
    assert sum(rig.answers(id)[0].cached_tokens for id in rig.submitted)
