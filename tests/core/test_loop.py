"""How a request ends: by its own rules, by an abort, or by a failure that is its alone."""

import pytest

from jax_engine.core.checks import InvalidRequestError
from tests.core.fake import EOS, NumberDetokenizer, Rig, numbers


@pytest.mark.parametrize(
    ("options", "tokens", "text", "reason", "stop_reason"),
    [
        ({"allowed_token_ids": [EOS], "ignore_eos": False}, [EOS], "", "stop", None),
        ({"allowed_token_ids": [EOS], "max_tokens": 2}, [EOS, EOS], "39 39 ", "length", None),
        ({"allowed_token_ids": [5], "stop_token_ids": [5], "max_tokens": 1}, [5], "", "stop", 5),
        ({"allowed_token_ids": [5], "stop_token_ids": [5], "include_stop_str_in_output": True}, [5], "5 ", "stop", 5),
        ({"allowed_token_ids": [5], "detokenize": False, "max_tokens": 1}, [5], "", "length", None),
    ],
)
def test_an_answer_ends_as_in_vllm(options, tokens, text, reason, stop_reason):
    rig = Rig()
    id = rig.add([1], **options)
    rig.finish()
    (answer,) = rig.answers(id)
    assert (answer.token_ids, answer.text, answer.finish_reason, answer.stop_reason) == (
        tokens,
        text,
        reason,
        stop_reason,
    )


def test_min_tokens_beyond_the_context_ends_at_the_context():
    rig = Rig(length=8)
    id = rig.add([1], min_tokens=20, max_tokens=20, ignore_eos=False)
    rig.finish()
    assert len(rig.answers(id)[0].token_ids) == 7


@pytest.mark.parametrize("steps", range(9))
def test_an_abort_at_any_step_ends_every_choice_once_and_stops_the_work(steps):
    rig = Rig(seqs=3, budget=6)
    rig.add([1], max_tokens=12)
    id = rig.add(numbers(0, 14), n=3, max_tokens=9)
    rig.step(steps)
    rig.abort(id)
    rig.abort(id)
    assert rig.reasons(id) == ["abort"] * 3
    rig.finish(cut_short=[id])
    assert all(len(plan.page_counts) == 1 for plan in rig.runner.plans[steps:])


@pytest.mark.parametrize("flag", ["finite", "valid"])
def test_a_flag_on_one_choice_fails_its_request_in_that_step_and_no_other(flag):
    rig = Rig()
    rig.add([1])
    id = rig.add([2], n=3)
    rig.step(2)
    rig.add([3])
    rig.runner.spoil = flag, 2
    rig.step()
    assert rig.reasons(id) == ["error"] * 3
    assert "not finite" in rig.answers(id)[0].stop_reason
    rig.finish(cut_short=[id])


@pytest.mark.parametrize("method", ["__init__", "push", "flush"])
def test_a_detokenizer_that_raises_fails_only_its_request(method):
    def overflow(*_):
        raise OverflowError("no room")

    broken = type("Broken", (NumberDetokenizer,), {method: overflow})
    rig = Rig(detokenizer=lambda prompt, sampling: (broken if prompt == (2,) else NumberDetokenizer)(prompt, sampling))
    rig.add([1], max_tokens=9)
    id = rig.add([2], n=2)
    rig.finish(cut_short=[id])
    assert [(answer.finish_reason, answer.stop_reason) for answer in rig.answers(id)] == [("error", "no room")] * 2


@pytest.mark.parametrize(("error", "field"), [(ValueError("a bug"), None), (InvalidRequestError("stop", "no"), "stop")])
def test_only_a_refusal_is_the_callers_fault_and_any_other_error_is_logged_with_its_place(caplog, error, field):
    class Broken(NumberDetokenizer):
        def push(self, token, may_stop):
            raise error

    rig = Rig(detokenizer=Broken)
    id = rig.add([2], n=2)
    rig.finish(cut_short=[id])
    assert [answer.refusal and answer.refusal.field for answer in rig.answers(id)] == [field] * 2
    assert ("in push" in caplog.text) == (field is None)
