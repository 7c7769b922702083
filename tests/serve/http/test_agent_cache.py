"""An agent's later turns hit the prefix cache with nothing configured, and nobody else's requests do."""

import copy
from dataclasses import replace

import pytest

from jax_engine.serve.protocols.issued_ids import IdIssuer, carried_salt
from tests.serve.http.chatter import TOOL_TEMPLATE, TOOLS, TWO_CALLS, Chatter

TASK = {"role": "user", "content": "A task that fills several pages. " * 2}


@pytest.fixture
def agent(make_rig):
    """A server with no keys."""
    return Chatter(make_rig(chat_template=TOOL_TEMPLATE))


def turn(agent, messages, **fields):
    """Returns how many tokens were cached, how many the prompt had, and the history for the next turn."""
    response = agent.create(TWO_CALLS, messages=messages, tools=TOOLS, **fields)
    called = response.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "7"} for call in called.tool_calls]
    usage = response.usage
    return usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens, [*messages, called.to_dict(), *results]


def with_ids(messages, id):
    def renamed(message):
        calls = [call | {"id": id} for call in message.get("tool_calls", ())]
        return message | {"tool_calls": calls, "tool_call_id": id}

    return list(map(renamed, messages))


def test_the_ids_of_tool_calls_lead_each_turn_to_its_own_conversations_pages(agent, loaded):
    page = loaded.limits.block_size
    _, first_length, history = turn(agent, [TASK])
    assert turn(agent, [TASK])[0] == 0, "a stranger with the same task"
    cached, second_length, history = turn(agent, history)
    assert cached > first_length - page
    assert turn(agent, history)[0] > second_length - page


def test_ids_that_a_client_made_up_share_nothing(agent):
    _, _, history = turn(agent, [TASK])
    for id in ("call_1", "call_" + "0" * 35):
        assert [turn(agent, with_ids(history, id))[0] for _ in range(2)] == [0, 0]


def test_prompt_cache_key_is_a_salt_and_user_is_not(agent):
    cached = [turn(agent, [TASK], prompt_cache_key=key)[0] for key in ("a" * 5000, "a" * 5000, "b")]
    assert cached[0] == cached[2] == 0 < cached[1]
    assert [turn(agent, [TASK], user="ann")[0] for _ in range(2)] == [0, 0]


def test_an_id_never_reveals_the_callers_own_salt(agent):
    _, _, history = turn(agent, [TASK], prompt_cache_key="secret")
    assert turn(agent, history)[0] == 0


def test_where_a_keys_callers_share_pages_neither_ids_nor_cache_keys_part_them(make_rig, loaded):
    instance = copy.copy(loaded)
    instance.validator = replace(loaded.validator, cache_scope="key")
    agent = Chatter(make_rig(instance, chat_template=TOOL_TEMPLATE))
    turn(agent, [TASK], prompt_cache_key="a")
    assert turn(agent, [TASK], prompt_cache_key="b")[0] > 0
    assert turn(agent, [TASK])[0] > 0


def test_an_id_fits_openais_limit_and_a_changed_one_carries_nothing(monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "fixed")  # One random change in a million passes the check.
    issuer = IdIssuer()
    id = issuer.new("call")
    assert (len(id), carried_salt([None, "other", id])) == (40, issuer.salt)
    changed = [id[:at] + ("1" if id[at] == "0" else "0") + id[at + 1 :] for at in range(5, 40)]
    assert carried_salt(changed) is None
