"""Measures how much of an agent's earlier prompt is cached on each later turn, on a server with no keys.

The clients send no salt or cache key, so only the ids that the server issued can lead a turn to its pages. Every turn
must call a tool, which keeps even a small model in the loop. It needs the `test` extra.
"""

import argparse
import itertools
import sys

import anthropic
import openai

from benchmarks.serving.process import our_command, running

TARGET = 0.95
MAX_TOKENS = 96
SYSTEM = "You run a harbour. Use one tool on each turn."
TASK = {"role": "user", "content": "Check everything, one thing at a time."}
PARAMETERS = {
    "type": "object",
    "properties": {"quay": {"type": "string", "enum": ["north", "south"], "description": "Where to look."}},
    "required": ["quay"],
    "additionalProperties": False,
}


def functions(count):
    return [{"name": f"check_{number}", "description": f"Reports on berth {number}."} for number in range(count)]


def result(turn):
    return f"Report {turn}: the berth is free, the tide is rising and the crane is in order."


def chat_turns(url, model, count):
    """Yields each turn's tokens of prompt, and how many of them were cached. So do the next two."""
    tools = [{"type": "function", "function": {**each, "parameters": PARAMETERS}} for each in functions(count)]
    history = [{"role": "system", "content": SYSTEM}, TASK]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": MAX_TOKENS}
    with openai_client(url) as client:
        for turn in itertools.count():
            reply = client.chat.completions.create(model=model, messages=history, tools=tools, **options)
            yield reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens
            message = reply.choices[0].message
            (call,) = message.tool_calls
            history += [message, {"role": "tool", "tool_call_id": call.id, "content": result(turn)}]


def responses_turns(url, model, count):
    tools = [{"type": "function", **each, "parameters": PARAMETERS} for each in functions(count)]
    history = [TASK]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": MAX_TOKENS}
    with openai_client(url) as client:
        for turn in itertools.count():
            reply = client.responses.create(model=model, instructions=SYSTEM, input=history, tools=tools, **options)
            yield reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens
            output = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": result(turn)}
            history += [*reply.output, output]


def messages_turns(url, model, count):
    tools = [{**each, "input_schema": PARAMETERS} for each in functions(count)]
    history = [TASK]
    options = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "max_tokens": MAX_TOKENS}
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=url, api_key="-", http_client=transport) as client:
        for turn in itertools.count():
            reply = client.messages.create(model=model, system=SYSTEM, messages=history, tools=tools, **options)
            yield reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.usage.cache_read_input_tokens
            output = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": result(turn)}
            history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [output]}]


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="-", http_client=openai.DefaultHttpxClient(trust_env=False))


PROTOCOLS = {"/v1/chat/completions": chat_turns, "/v1/responses": responses_turns, "/v1/messages": messages_turns}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--tools", type=int, default=30)
    parser.add_argument("--max-model-len", type=int, default=6144)
    arguments = parser.parse_args()
    if arguments.turns < 2:
        parser.error("--turns must be at least 2")
    lowest = 1.0
    with running(our_command(arguments.model, "--max-model-len", arguments.max_model_len)) as server:
        for path, loop in PROTOCOLS.items():
            turns = list(itertools.islice(loop(server.url, arguments.model, arguments.tools), arguments.turns))
            shares = [min(cached / earlier, 1) for (earlier, _), (_, cached) in itertools.pairwise(turns)]
            lowest = min(lowest, *shares)
            print(f"{path}: prompts of {turns[0][0]} to {turns[-1][0]} tokens; the first had {turns[0][1]} cached")
            print("  cached share of the earlier prompt, from turn 2:", *(f"{share:.1%}" for share in shares))
    print(f"The lowest share is {lowest:.1%}, and the target {TARGET:.0%}")
    sys.exit(lowest < TARGET)


if __name__ == "__main__":
    main()
