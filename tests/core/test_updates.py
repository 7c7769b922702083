import pytest

from jax_engine.core.updates import ChoiceCollector, TokenLogprobs, Update

FIRST = TokenLogprobs(token=5, logprob=-0.5, rank=1, top=((5, -0.5), (9, -2.0)))
SECOND = TokenLogprobs(token=6, logprob=-1.25, rank=3, top=((1, -0.25), (2, -1.0)))


@pytest.mark.parametrize("compact", [False, True])
def test_interleaved_updates_are_joined_by_request_and_choice(compact):
    collector = ChoiceCollector(compact)
    for update in [
        Update(8, 1, 16, (5,), "é", (FIRST,), prompt_logprobs=[SECOND]),
        Update(8, 0, 16, (1,), "a"),
        Update(7, 0, 0, finish_reason="abort"),
        Update(8, 1, 16, (6,), "!", (SECOND,), finish_reason="stop", stop_reason="!", drafted=2),
        Update(8, 0, 16, (2,), "b"),
    ]:
        collector.add(update)
    listed = [
        [choice._replace(token_ids=list(choice.token_ids), logprobs=list(choice.logprobs)) for choice in choices]
        for choices in collector.choices_by_request()
    ]
    assert listed == [
        [Update(7, 0, 0, [], "", [], finish_reason="abort")],
        [
            Update(8, 0, 16, [1, 2], "ab", []),
            Update(8, 1, 16, [5, 6], "é!", [FIRST, SECOND], [SECOND], "stop", "!", drafted=2),
        ],
    ]
    assert collector.num_finished == 2
    assert collector.bytes == 4 * 4 + len("abé!".encode()) + 2 * (16 + 2 * 8)
    assert collector.pop(8, 1).text == "é!"
    assert [(choice.request_id, choice.choice) for choice in collector.choices()] == [(7, 0), (8, 0)]
