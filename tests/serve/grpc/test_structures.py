"""Structured output over gRPC. Its refusals are with the others."""

import json
import threading

import pytest

from jax_engine import StructuredOutputsParams
from jax_engine.text.grammar import trial
from tests.serve.rig import PATIENCE, answer, completes, solo, wait_until
from tests.text.grammar.schemas import SCHEMAS


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"json_schema": json.dumps(SCHEMAS["person"])}, {"json": SCHEMAS["person"]}),
        ({"regex": "[a-f]{5}"},) * 2,
        ({"grammar": 'root ::= [0-9] "!"'},) * 2,
        ({"json_object": True},) * 2,
        ({"choice": {"choices": ["yes", "no"]}}, {"choice": ["yes", "no"]}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_constraint_means_what_it_does_in_python(rig, tiny_llm, sent, meant):
    expected = solo(tiny_llm, ignore_eos=False, structured_outputs=StructuredOutputsParams(**meant))
    assert answer(rig.generate(ignore_eos=False, **sent)) == expected.outputs[0].token_ids


def test_grammars_that_are_slow_to_compile_hold_up_no_plain_request_and_can_be_aborted(rig, tiny_llm, monkeypatch):
    tried = trial.try_structure
    may_go = threading.Event()
    monkeypatch.setattr(trial, "try_structure", lambda structure: may_go.wait(2 * PATIENCE) and tried(structure))
    rig.hold_after(12)
    slow = [rig.generate(id="slow", regex="[xy]{99}", ignore_eos=False) for _ in range(40)]
    try:
        wait_until(lambda: len(rig.server.service._calls.get(("", "slow"), ())) == 40)
        assert answer(rig.generate()) == solo(tiny_llm).outputs[0].token_ids
        rig.abort("slow")
    finally:
        may_go.set()
    rig.wait_for_calls(40)
    rig.release()
    assert {completes(stream)[0].finish_reason for stream in slow} == {"abort"}
    rig.wait_until_empty()
