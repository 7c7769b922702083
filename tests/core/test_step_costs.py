"""How much of a prompt a step takes beside a stream, on fake devices whose steps' times are known."""

import pytest

from tests.core.fake import Rig, numbers

DEVICES = {
    "a laptop, which waits for its arithmetic": lambda tokens: 0.020 + 0.0012 * tokens,
    "an accelerator, which waits for its memory": lambda tokens: max(0.012, 0.0002 * tokens),
}


def steps_beside_a_decode(seconds, is_streamed, overlap=False):
    """The sizes of the steps that compute a long prompt, in an engine that has run such a prompt before."""
    rig = Rig(pages=512, budget=256, scope="off", overlap=overlap)
    rig.runner.seconds = seconds
    rig.cached(numbers(0, 256))
    rig.add([1], max_tokens=60, is_streamed=is_streamed)
    rig.step(3)
    first = len(rig.runner.plans)
    rig.add(numbers(1, 600), max_tokens=1)
    rig.finish()
    return [len(plan.tokens) for plan in rig.runner.plans[first:] if len(plan.tokens) > 1]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_a_prompt_makes_a_streams_steps_two_to_three_times_as_long(device, overlap):
    seconds = DEVICES[device]
    *whole, last = (seconds(size) / seconds(1) for size in steps_beside_a_decode(seconds, True, overlap))
    assert max(*whole, last) <= 3
    assert min(whole[2:]) >= 2  # The first two may be sized before any such step has been read.


@pytest.mark.parametrize("device", DEVICES)
def test_a_prompt_takes_whole_steps_beside_a_request_that_is_not_streamed(device):
    assert steps_beside_a_decode(DEVICES[device], False) == [256, 256, 91]


def test_steps_that_are_too_short_to_notice_are_not_cut():
    assert steps_beside_a_decode(lambda tokens: 0.00005 * tokens, True) == [256, 256, 91]
