"""The real clients, with their defaults, on a model that follows a script."""

import asyncio

import agents
import pytest
from pydantic_ai.exceptions import ModelContextWindowExceededError

from tests.serve.http import agent_loops
from tests.serve.http.agent_loops import LOOPS, QUESTION, RESULT, Arguments, async_openai
from tests.serve.http.scripted import anthropic_client, call
from tests.serve.http.web import openai_client

PARIS = call("get_temperature", city="Paris")
OBAN = call("get_temperature", city="Oban")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_tool_loop_runs_and_its_second_turn_has_the_whole_first_one_cached(scripted, loaded, loop, stream):
    def hits():
        return sum(each.value for each in scripted.web.metrics() if each.name == "vllm:prefix_cache_hits_total")

    before = hits()
    scripted.says(f"<think>Hm.</think>Wait.\n{PARIS}\n{OBAN}", "Mild.")
    cities, answer = loop(scripted.url, "tiny", stream)
    assert (sorted(cities), answer) == (["Oban", "Paris"], "Mild.")
    first, second = scripted.prompts
    assert second == f"{first}Hm.Wait.{PARIS}{OBAN}|tool:{RESULT}|tool:{RESULT}|assistant:"
    assert hits() - before > len(first) - loaded.limits.block_size


def test_each_client_parses_a_structured_answer(scripted):
    async def run_agent():
        async with async_openai(scripted.url) as client:
            agent = agents.Agent(name="A", model=agents.OpenAIResponsesModel("tiny", client), output_type=Arguments)
            return await agents.Runner.run(agent, QUESTION, run_config=agents.RunConfig(tracing_disabled=True))

    scripted.says('{"city": "Oban"}')
    history = [{"role": "user", "content": QUESTION}]
    with openai_client(scripted.url) as openai, anthropic_client(scripted.url) as claude:
        answers = [
            openai.responses.parse(model="tiny", input=QUESTION, text_format=Arguments).output_parsed,
            claude.messages.parse(model="tiny", max_tokens=99, messages=history, output_format=Arguments).parsed_output,
            asyncio.run(run_agent()).final_output,
        ]
    assert answers == [Arguments(city="Oban")] * 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", [loop for loop in LOOPS if loop.__name__.startswith("pydantic_ai")])
def test_a_client_recognises_an_overlong_prompt_in_every_protocol(scripted, monkeypatch, loop, stream):
    monkeypatch.setattr(agent_loops, "QUESTION", "a" * 600)
    with pytest.raises(ModelContextWindowExceededError):
        loop(scripted.url, "tiny", stream)


def test_anthropics_tool_runner_sends_the_whole_history_when_its_thread_is_not_found(scripted):
    scripted.says(PARIS, OBAN, "Mild.")
    assert agent_loops.anthropic_runner(scripted.url, "tiny", stream=False) == (["Paris", "Oban"], "Mild.")
    assert scripted.prompts[2].startswith(scripted.prompts[1] + OBAN)
