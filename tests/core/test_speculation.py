"""Drafting and verifying on the fake runner. `Rig.finish` compares every answer with its solo run."""

from array import array
from random import Random
from types import SimpleNamespace

import pytest

from jax_engine.core.speculation import ngram
from tests.core.fake import EOS, PAGE, Rig, Steps, digest, numbers, solo


def totals(rig, id):
    return [(answer.accepted, answer.drafted) for answer in rig.answers(id)]


def sizes(plans):
    return [len(plan.tokens) for plan in plans]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_drafter_that_knows_the_answer_is_always_accepted_whatever_the_options(overlap, groups):
    """It sees the same noise, penalties and masks as the target, through preemptions and cache hits."""
    rig = Rig(pages=16, overlap=overlap, groups=groups).draft_model()
    options = [{"n": 2}, {"frequency_penalty": 1}, {"logit_bias": {3: 1}, "logprobs": 2}, {"min_tokens": 9}]
    ids = [rig.add(numbers(0, 9), seed=seed, max_tokens=30, **extra) for seed, extra in enumerate(options)]
    rig.finish()
    assert rig.scheduler.preemptions
    assert all(accepted == drafted > 10 for id in ids for accepted, drafted in totals(rig, id))


def test_a_cache_hit_serves_the_draft_model_too_and_a_recycled_page_does_not(groups):
    rig = Rig(pages=8, groups=groups).draft_model()
    for start, cached in [(0, False), (0, True), (1, False), (2, False), (0, False)]:
        before = len(rig.draft_runner.plans)
        id = rig.add(numbers(start, 4 * PAGE + 1), max_tokens=10)
        rig.finish()
        assert rig.draft_runner.plans[before].positions[0] == cached * 4 * PAGE
        assert all(accepted == drafted > 0 for accepted, drafted in totals(rig, id))


@pytest.mark.parametrize("stop_at", range(3, 9))
def test_an_answer_ends_at_a_stop_token_among_accepted_drafts(stop_at, groups):
    rig = Rig(groups=groups).draft_model(max_drafts=5)
    tokens, _ = solo([1], rig.request([1], max_tokens=20)[1], 0, 99)
    id = rig.add([1], max_tokens=20, stop_token_ids=[tokens[stop_at]])
    rig.finish()
    assert rig.answers(id)[0].accepted < len(rig.answers(id)[0].token_ids) <= stop_at + 1


def test_drafts_end_where_the_draft_models_context_does_and_a_longer_prompt_is_served():
    rig = Rig().draft_model(length=12)
    short, long = rig.add([1], max_tokens=30), rig.add(numbers(0, 20), max_tokens=9)
    rig.finish()
    assert 0 < totals(rig, short)[0][1] < 12 and totals(rig, long) == [(0, 0)]


def test_a_draft_model_far_behind_catches_up_by_one_budget_a_step():
    rig = Rig(budget=8).draft_model()
    id = rig.add(numbers(0, 30), max_tokens=20)
    rig.finish()
    assert sizes(rig.draft_runner.plans)[6:10] == [8] * 4 and totals(rig, id)[0][0] > 0


@pytest.mark.parametrize("fault", ["finite", "valid", "raises"])
def test_a_fault_in_the_draft_model_fails_nothing(fault):
    rig = Rig().draft_model()
    for seed in range(2):
        rig.add([1], seed=seed, max_tokens=20)
    rig.step(3)
    rig.draft_runner.spoil = fault, 0
    rig.draft_runner.is_wrong_after = (lambda _: 1 / 0) if fault == "raises" else rig.draft_runner.is_wrong_after
    rig.finish()
    assert rig.draft_runner.spoil is None


@pytest.mark.parametrize(
    ("flag", "row", "reason"), [("valid", 0, "error"), ("valid", 2, "length"), ("finite", 2, "length")]
)
def test_a_fault_in_a_rejected_draft_fails_nothing_and_one_in_a_real_row_only_its_request(flag, row, reason, groups):
    rig = Rig(groups=groups).draft_model(is_wrong_after=lambda context: context[0] == 1)
    struck, healthy = rig.add([1], max_tokens=20), rig.add([2], max_tokens=20)
    rig.step()
    rig.runner.spoil = flag, row
    rig.step()
    assert sizes(rig.runner.plans)[-1] == 8
    rig.finish(cut_short=[struck])
    assert rig.reasons(struck) + rig.reasons(healthy) == [reason, "length"]


@pytest.mark.parametrize("overlap", [False, True])
def test_forced_tokens_are_drafts_with_no_drafter(overlap, groups):
    rig = Rig(overlap=overlap, groups=groups)
    id = rig.add([1], constraint=Steps, max_tokens=40)
    rig.finish()
    ((accepted, drafted),) = totals(rig, id)
    assert accepted == drafted >= 18 and len(rig.runner.plans) <= 40 - accepted


def test_a_constraint_that_raises_fails_its_request_only_at_a_position_that_is_reached(groups):
    class Fragile(Steps):
        after = staticmethod(lambda context: range(EOS))

        def allowed(self, tokens, position):
            if list(tokens[1:position]) != answer[: position - 1] or position == 12:
                raise OverflowError("too complex")
            return super().allowed(tokens, position)

        def forced(self, tokens):
            return []

    rig = Rig(groups=groups).drafting(lambda _: ngram.NgramDrafter(3, range(1, 2)))
    options = {"allowed_token_ids": [1, 2], "max_tokens": 20}
    answer, _ = solo([1], rig.request([1], **options)[1], 0, 99)
    id = rig.add([1], constraint=Fragile, **options)
    rig.add([2])
    rig.finish(cut_short=[id])
    (got,) = rig.answers(id)
    assert (got.token_ids, got.stop_reason) == (answer[:11], "too complex") and got.drafted > got.accepted


def test_constraints_that_leave_no_token_are_named():
    rig = Rig()
    id = rig.add([1], constraint=Steps, allowed_token_ids=[7])
    rig.step()
    assert "no token satisfies" in rig.answers(id)[0].stop_reason


def like_a_cpu(tokens):
    return 20 + tokens


def speed_up_from_drafts(requests, accuracy, drafter_cost=0.2):
    """The simulated time without drafts, over that with them. `drafter_cost` is relative to the target's step."""
    seconds = []
    for drafts in (True, False):
        rig = Rig(pages=1000, seqs=32, budget=256, length=128)
        rig.runner.seconds = like_a_cpu
        rig.draft_model(
            max_drafts=5,
            is_wrong_after=lambda context: digest(context) % 100 >= accuracy,
            seconds=lambda tokens: drafter_cost * like_a_cpu(tokens),
        )
        rig.draft_runner.plans.clear()
        if not drafts:
            rig.drafting(None)
        for seed in range(requests):
            rig.add(numbers(seed, 20), seed=seed, max_tokens=100)
        rig.finish()
        target, draft = (sum(map(like_a_cpu, sizes(runner.plans))) for runner in (rig.runner, rig.draft_runner))
        seconds.append(target + drafter_cost * draft)
    return seconds[1] / seconds[0]


@pytest.mark.parametrize(
    ("requests", "accuracy", "drafter_cost", "least"),
    [(1, 80, 0.2, 1.3), (1, 0, 0.2, 0.93), (1, 80, 1, 1), (32, 70, 0.3, 0.99)],
)
def test_drafting_turns_itself_down_where_it_does_not_pay(requests, accuracy, drafter_cost, least):
    assert speed_up_from_drafts(requests, accuracy, drafter_cost) >= least


def test_drafting_stops_when_further_tokens_cost_as_much_as_the_first():
    rig = Rig(pages=64).draft_model(is_wrong_after=lambda context: digest(context) % 2)
    rig.runner.seconds = float
    id = rig.add([1], max_tokens=200)
    rig.finish()
    assert 0 < totals(rig, id)[0][1] <= 6


def test_an_ngram_match_is_the_latest_of_the_longest_size_and_costs_the_same_in_any_context(monkeypatch):
    random = Random(0)
    hashed = []
    crc32 = ngram.crc32
    monkeypatch.setattr(ngram, "crc32", lambda gram: hashed.append(gram) or crc32(gram))
    tokens = array("i", [0])
    right = 0
    index = ngram._Index(SimpleNamespace(last_position=2000, prompt_length=1), range(2, 5))
    for _ in range(600):
        tokens.append(random.randrange(5))
        hashed.clear()
        matched = index.match(tokens)
        text = bytes(list(tokens))
        assert len(hashed) <= 6
        ends = [found + size for size in (4, 3, 2) if (found := text[:-1].rfind(text[-size:])) >= 0]
        right += (index.source if matched else None) == next(iter(ends), None)
        assert not matched or text[: index.source].endswith(text[-matched:])
    assert right >= 570  # A collision in the table may lose a match.
