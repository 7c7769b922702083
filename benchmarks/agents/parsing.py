"""Times the parser on a streamed tool call with 100 kB of arguments and with 1 MB, in each syntax.

The call writes a file of Python source, and arrives four characters at a time. Each time is the least of a few turns.
"""

import argparse
import inspect
import json
import time

from jax_engine.core.events import ToolCall, tool_calls_of
from jax_engine.text.conversation import Tool
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.tools.formats import TOOL_PARSERS, model_format
from jax_engine.text.tools.model_format import AnswerParser
from jax_engine.text.tools.offer import Offer

DELTA = 4
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
OFFER = Offer(tools={"write": Tool("write", SCHEMA, strict=False)})


def formats():
    """Returns each syntax once, under a parser's name. Two have none, and are told from a sign in their templates."""
    named = {name: model_format("", name, None) for name, syntaxes in TOOL_PARSERS.items() if syntaxes}
    named |= {
        name: model_format(sign, None, None)
        for name, sign in [("functionary", "<function="), ("nemotron", "<TOOLCALL>")]
    }
    first_names = {format: name for name, format in reversed(named.items())}
    return {name: format for name, format in named.items() if first_names[format] == name}


def seconds(format, size):
    """Returns the CPU time of the whole call, and the number of its deltas."""
    source = inspect.getsource(argparse)
    arguments = {"path": "a.py", "text": (source * (size // len(source) + 1))[:size]}
    text = str.__str__(format.tool_calls.write([ToolCall("write", json.dumps(arguments))]))
    deltas = [text[start : start + DELTA] for start in range(0, len(text), DELTA)]
    writer = EventWriter(max_tool_calls=1)
    parser = AnswerParser(format, OFFER, writer)
    began = time.thread_time()
    for delta in deltas:
        parser.push(delta, last=False)
    parser.push("", last=True)
    elapsed = time.thread_time() - began
    (call,) = tool_calls_of(writer.take_events())
    assert json.loads(call.arguments) == arguments
    return elapsed, len(deltas)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=100_000, help="characters in the smaller call")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{'syntax':16} {'small, ms':>10} {'large, ms':>10} {'ratio':>6} {'µs a delta':>11}")
    for name, format in formats().items():
        turns = [[seconds(format, arguments.size * scale) for scale in (1, 10)] for _ in range(arguments.turns)]
        (small, _), (large, deltas) = map(min, zip(*turns, strict=True))
        print(f"{name:16} {small * 1e3:10.1f} {large * 1e3:10.1f} {large / small:6.1f} {large / deltas * 1e6:11.2f}")


if __name__ == "__main__":
    main()
