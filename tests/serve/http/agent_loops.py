"""A whole tool loop with each real client, written as its documentation would have it.

Each takes the server's address, the model's name and whether to stream. It returns the cities that the tool was called
with, and the final answer. The clients keep their defaults, except that they ignore proxies and send no traces.
"""

import asyncio

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.serve.http.scripted import anthropic_client
from tests.serve.http.web import openai_client

QUESTION = "What is the temperature in Paris?"
RESULT = "23 degrees"
MAX_TURNS = 3


class Arguments(pydantic.BaseModel):
    city: str


def thermometer():
    cities = []

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        cities.append(city)
        return RESULT

    return cities, get_temperature


def strict_tool(function):
    return openai.pydantic_function_tool(Arguments, name=function.__name__, description=function.__doc__)


def async_openai(url):
    return openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key="-", http_client=openai.DefaultAsyncHttpxClient(trust_env=False)
    )


def openai_chat(url, model, stream):
    cities, tool = thermometer()
    history = [{"role": "user", "content": QUESTION}]
    with openai_client(url) as client:
        for _ in range(MAX_TURNS):
            request = {"model": model, "messages": history, "tools": [strict_tool(tool)]}
            if stream:
                with client.chat.completions.stream(**request) as events:
                    message = events.get_final_completion().choices[0].message
            else:
                message = client.chat.completions.parse(**request).choices[0].message
            if not message.tool_calls:
                break
            history.append(message)
            for call in message.tool_calls:
                result = tool(call.function.parsed_arguments.city)
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return cities, message.content


def openai_responses(url, model, stream):
    cities, tool = thermometer()
    history = [{"role": "user", "content": QUESTION}]
    with openai_client(url) as client:
        for _ in range(MAX_TURNS):
            request = {"model": model, "input": history, "tools": [strict_tool(tool)]}
            if stream:
                with client.responses.stream(**request) as events:
                    response = events.get_final_response()
            else:
                response = client.responses.parse(**request)
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                break
            history += response.output
            for call in calls:
                result = tool(call.parsed_arguments.city)
                history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return cities, response.output_text


def anthropic_runner(url, model, stream):
    cities, tool = thermometer()
    request = {"model": model, "max_tokens": 1024, "messages": [{"role": "user", "content": QUESTION}]}
    with anthropic_client(url) as client:
        tools = [anthropic.beta_tool(tool)]
        message = client.beta.messages.tool_runner(
            **request, tools=tools, stream=stream, max_iterations=MAX_TURNS
        ).until_done()
    return cities, message.content[-1].text


def agents_sdk(url, model, stream):
    cities, tool = thermometer()
    config = agents.RunConfig(tracing_disabled=True)

    async def run():
        async with async_openai(url) as client:
            served = agents.OpenAIResponsesModel(model, client)
            agent = agents.Agent(name="Forecaster", model=served, tools=[agents.function_tool(tool)])
            if not stream:
                return await agents.Runner.run(agent, QUESTION, run_config=config, max_turns=MAX_TURNS)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config, max_turns=MAX_TURNS)
            async for _ in result.stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)
    return cities, asyncio.run(run()).final_output


def _pydantic_ai(client, served, stream):
    cities, tool = thermometer()

    async def read_events(_, events):
        async for _ in events:
            pass

    async def run():
        async with client:
            agent = pydantic_ai.Agent(served, tools=[tool])
            return await agent.run(QUESTION, event_stream_handler=read_events if stream else None)

    return cities, asyncio.run(run()).output


def pydantic_ai_chat(url, model, stream):
    client = async_openai(url)
    return _pydantic_ai(client, OpenAIChatModel(model, provider=OpenAIProvider(openai_client=client)), stream)


def pydantic_ai_responses(url, model, stream):
    client = async_openai(url)
    return _pydantic_ai(client, OpenAIResponsesModel(model, provider=OpenAIProvider(openai_client=client)), stream)


def pydantic_ai_messages(url, model, stream):
    transport = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    client = anthropic.AsyncAnthropic(base_url=url, api_key="-", http_client=transport)
    return _pydantic_ai(client, AnthropicModel(model, provider=AnthropicProvider(anthropic_client=client)), stream)


LOOPS = [
    openai_chat,
    openai_responses,
    anthropic_runner,
    agents_sdk,
    pydantic_ai_chat,
    pydantic_ai_responses,
    pydantic_ai_messages,
]
