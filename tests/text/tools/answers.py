"""Each family's way to write two calls, copied from what its chat template writes, and a way to parse any answer."""

import json
from types import SimpleNamespace
from typing import NamedTuple

from jax_engine.core.events import content_of, reasoning_of, tool_calls_of
from jax_engine.text.conversation import Conversation
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.tools.formats import model_format
from jax_engine.text.tools.model_format import AnswerParser
from jax_engine.text.tools.offer import Offer

TIDE = {
    "type": "object",
    "properties": {
        "at": {"type": "string"},
        "code": {"$ref": "#/$defs/Code"},
        "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "high": {"type": "boolean"},
        "more": {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}},
    },
    "required": ["at"],
    "$defs": {"Code": {"type": "string", "pattern": "^[0-9]+$"}},
}
ARGUMENTS = {"at": "Oban", "code": "7", "days": 7, "high": True, "more": {"tags": ["é"]}}
CALLS = [("tide", ARGUMENTS), ("now", {})]


def function(name, parameters=None, strict=False):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def tools(strict=False):
    return [function("tide", TIDE, strict), function("now", {"type": "object", "properties": {}}, strict)]


class Family(NamedTuple):
    sign: str  # what its template holds
    parser: str | None  # vLLM's name
    text: str  # `CALLS`
    special: tuple[str, ...] = ()  # the markers that its tokenizer may have as special tokens

    @property
    def format(self):
        return model_format(self.sign, None, None)


_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_OBJECTS = [f'{{"name": "tide", "arguments": {_JSON}}}', '{"name": "now", "arguments": {}}']
_LIST = f"[{', '.join(_OBJECTS)}]"
_BARE = [("at", "Oban"), ("code", "7"), ("days", "7"), ("high", "true"), ("more", '{"tags": ["é"]}')]
_PYTHON = '[tide(at="Oban", code="7", days=7, high=True, more={"tags": ["é"]}), now()]'
_DEEPSEEK = (
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)
_GLM = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|observation|>")
_MISTRAL = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")


def _each(layout):
    return "".join(layout.format(key, value, "true" if key in ("at", "code") else "false") for key, value in _BARE)


def _dsml(section):
    parameters = _each('<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n')
    return (
        f'<｜DSML｜{section}>\n<｜DSML｜invoke name="tide">\n{parameters}</｜DSML｜invoke>\n'
        f'<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜{section}>'
    )


FAMILIES = {
    "qwen xml": Family(
        "<tool_call><function=f><parameter=a></tool_call>",
        "qwen3_coder",
        "<tool_call>\n<function=tide>\n"
        + _each("<parameter={0}>\n{1}\n</parameter>\n").replace("true", "True")
        + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        _GLM[:2],
    ),
    "glm 4.6": Family(
        "</tool_call><arg_key>",
        "glm45",
        "<tool_call>tide\n"
        + _each("<arg_key>{0}</arg_key>\n<arg_value>{1}</arg_value>\n")
        + "</tool_call>\n<tool_call>now\n</tool_call>",
        _GLM,
    ),
    "glm 4.7": Family(
        "</tool_call><arg_key></arg_key><arg_value>",
        "glm47",
        f"<tool_call>tide{_each('<arg_key>{0}</arg_key><arg_value>{1}</arg_value>')}</tool_call>"
        "<tool_call>now</tool_call>",
        _GLM,
    ),
    "hermes": Family(
        '<|start_of_role|></tool_call>"parameters"',
        "hermes",
        "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _OBJECTS),
        _GLM[:2],
    ),
    "granite": Family("<|start_of_role|>", "granite", f"<|tool_call|>{_LIST}", ("<|tool_call|>",)),
    "functionary": Family(
        '<function="parameters"', None, f"<function=tide>{_JSON}</function><function=now>{{}}</function>"
    ),
    "llama": Family(
        '"parameters"', "llama3_json", "; ".join(_OBJECTS).replace('"arguments"', '"parameters"'), ("<|python_tag|>",)
    ),
    "mistral": Family(
        "[TOOL_CALLS][ARGS]", "mistral", f"[TOOL_CALLS]tide[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}", _MISTRAL
    ),
    "mistral with ids": Family(
        "[TOOL_CALLS][CALL_ID][ARGS]",
        "mistral",
        f"[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{_JSON}[TOOL_CALLS]now[CALL_ID]000000001[ARGS]{{}}",
        _MISTRAL,
    ),
    "older mistral": Family(
        "[TOOL_CALLS]", "mistral", "[TOOL_CALLS]" + _LIST.replace("{}}", '{}, "id": "a1b2c3d4e"}'), _MISTRAL[:1]
    ),
    "gemma": Family(
        "<|tool_call><|channel>",
        "gemma4",
        '<|tool_call>call:tide{at:<|"|>Oban<|"|>,code:<|"|>7<|"|>,days:7,high:true,more:{tags:[<|"|>é<|"|>]}}'
        "<tool_call|><|tool_call>call:now{}<tool_call|>",
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
    ),
    "harmony": Family(
        "<|channel|>",
        "openai",
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{_JSON}<|call|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}<|call|>",
        _HARMONY,
    ),
    "phi": Family("<|tool|>", "phi4_mini_json", f"functools{_LIST}", ("<|tool_call|>", "<|/tool_call|>")),
    "nemotron": Family("<TOOLCALL>", None, f"<TOOLCALL>{_LIST}</TOOLCALL>"),
    "deepseek v3": Family(
        "<｜tool▁sep｜>```json",
        "deepseek_v3",
        "{0}{1}function{2}tide\n```json\n{5}\n```{3}\n{1}function{2}now\n```json\n{{}}\n```{3}{4}".format(
            *_DEEPSEEK, _JSON
        ),
        _DEEPSEEK,
    ),
    "deepseek v3.1": Family(
        "<｜tool▁sep｜>", "deepseek_v31", "{0}{1}tide{2}{5}{3}{1}now{2}{{}}{3}{4}".format(*_DEEPSEEK, _JSON), _DEEPSEEK
    ),
    "deepseek v3.2": Family("｜DSML｜function_calls", "deepseek_v32", _dsml("function_calls"), ("｜DSML｜",)),
    "deepseek v4": Family("｜DSML｜", "deepseek_v4", _dsml("tool_calls"), ("｜DSML｜",)),
    "kimi": Family(
        "<|tool_call_begin|>",
        "kimi_k2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{_JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
        ("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ),
    "minimax": Family(
        "<minimax:tool_call>",
        "minimax_m2",
        '<minimax:tool_call>\n<invoke name="tide">\n'
        + _each('<parameter name="{0}">{1}</parameter>\n')
        + '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
        ("<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    "pythonic": Family("<|python_start|>", "pythonic", _PYTHON, ("<|python_start|>", "<|python_end|>")),
    "lfm2": Family(
        "<|tool_call_start|>",
        "lfm2",
        f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
}


def parts(events):
    """The reasoning, the content and the calls."""
    calls = [(call.name, json.loads(call.arguments.encode())) for call in tool_calls_of(events)]
    return reasoning_of(events), content_of(events), calls


def parse(format, deltas, offered=None, is_cut_off=False):
    """A string is given a character at a time."""
    offer = Offer(tools=Conversation(messages=[], tools=tools() if offered is None else offered).callable_tools)
    writer = EventWriter(max_tool_calls=100 if offer.tools else 0)
    parser = AnswerParser(format, offer, writer)
    for delta in deltas:
        parser.push(delta, last=False)
    parser.push("", last=True, is_cut_off=is_cut_off)
    writer.finish()
    return parts(writer.take_events())


def sampling(max_tokens=10**6):
    """What a `ChatDetokenizer` reads of a request's options."""
    options = {"stop": (), "include_stop_str_in_output": False, "skip_special_tokens": True, "is_structured": True}
    return SimpleNamespace(max_tokens=max_tokens, **options)
