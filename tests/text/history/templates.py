"""Small chat templates. Each but the first lacks something that a family of real templates lacks."""

_TOOLS = "{% if tools %}<|start|>tools{{ tools | tojson }}<|end|>{% endif %}"
_CALL = "[CALL]{{ call.function.name }}{{ call.function.arguments | tojson }}"
_CALLS = f"{{% for call in m.tool_calls %}}{_CALL}{{% endfor %}}"
_ALTERNATE = "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}{% endif %}"


def _turns(body, before="", over="messages"):
    turn = f"{before}<|start|>{{{{ m.role }}}}:{body}<|end|>"
    return f"{{% for m in {over} %}}{turn}{{% endfor %}}{{{{ '<|start|>assistant:' if add_generation_prompt }}}}"


def _fails_if(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


_CONTENT = "{{ m.content }}"
COMPLETE = _TOOLS + _turns("{{ m.reasoning_content }}" + _CONTENT + _CALLS)
TEMPLATES = {
    "complete": COMPLETE,
    "no tools or calls": _turns(_CONTENT),
    "only mentions tools": "{{ 'Use tools.' if tools }}" + _turns(_CONTENT),
    "no results or system": _turns(_CONTENT, over="messages if m.role in ('user', 'assistant')"),
    "alternating": _turns(_CONTENT, _ALTERNATE),
    "tools in the system message": _turns(_CONTENT + "{{ '<|tool|>' + m.tools if 'tools' in m }}"),
    "one leading system": _TOOLS + _turns(_CONTENT + _CALLS, _fails_if("m.role == 'system' and not loop.first")),
    "arguments as text": _TOOLS + _turns(_CONTENT + _CALLS.replace("| tojson", "+ ''")),
    "arguments as items": _TOOLS + _turns(_CONTENT + _CALLS.replace("| tojson", "| items | list")),
    "ids for names": _TOOLS + _turns(_CONTENT + _CALLS.replace("call.function.name", "call.id")),
    "needs a list of tools": "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + _turns(_CONTENT + _CALLS),
    "walks schemas": "{% for tool in tools or () %}{{ tool.function.name + ' ' + tool.function.description }}"
    "{% for name, value in tool.function.parameters.properties.items() if name != 'description' %}"
    "{{ name + ':' + value.get('type', '') + value.get('description', '') }}{% endfor %}{% endfor %}"
    + _turns(_CONTENT + _CALLS),
    # As in gpt-oss: one call a message, a result only after a call, and reasoning or content but not both.
    "one call": _TOOLS
    + _turns(
        "{{ m.thinking }}" + _CONTENT + _CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
        _fails_if("m.role == 'tool' and not (loop.previtem and loop.previtem.tool_calls)")
        + _fails_if("m.tool_calls and m.thinking and m.content")
        + _fails_if("m.role == 'assistant' and '<|start|>' in m.content"),
    ),
    # As in Mistral's: short ids, no content beside calls, and roles that alternate apart from calls and results.
    "short ids": _TOOLS
    + "{% for m in messages if m.role not in ('system', 'tool') and not m.tool_calls %}"
    + _ALTERNATE
    + "{% endfor %}"
    + _turns(
        "{{ m.content if not m.tool_calls }}{{ '#' + m.tool_call_id if m.role == 'tool' }}"
        + _CALLS.replace(_CALL, _CALL + "#{{ call.id }}" + _fails_if("call.id | length != 9")),
        _fails_if("m.role == 'assistant' and not (m.content or m.tool_calls)"),
    ),
}
