"""Gives past tool calls and their results the form that a template shows, or else writes them as text."""

import base64
import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.events import ToolCall
from jax_engine.core.pacing import pause
from jax_engine.text.history.probes import TemplateSupport
from jax_engine.text.history.tool_list import WriteCalls
from jax_engine.text.history.turns import joined
from jax_engine.text.messages import CheckedMessage, json_text, new_message

Call = dict[str, Any]

_NINE_CHARACTERS = re.compile("[A-Za-z0-9]{9}")


def _given_id(fields: Mapping[str, Any], key: str) -> str:
    return str(fields.get(key) or "")


def _wrapped_call(given: Call) -> Call:
    """Returns the call in OpenAI's shape, without the `index` that a client may have kept from a stream."""
    if not isinstance(given.get("function"), Mapping):
        function = {"name": given["name"], "arguments": given["arguments"]}
        given = {"id": given.get("id"), "type": "function", "function": function}
    call = {key: value for key, value in given.items() if key != "index" and value not in (None, "")}
    call.setdefault("type", "function")
    return call


def _as_object(arguments: Mapping[str, Any] | str) -> Mapping[str, Any]:
    """Text that holds no object becomes the value of one parameter."""
    return {"arguments": arguments} if isinstance(arguments, str) else arguments


class _Ids:
    """Chooses the ids that the template sees. An id depends only on earlier calls, so later turns never change it."""

    def __init__(self, style: str) -> None:
        self._style = style
        self._numbers = count()
        self._chosen: dict[str, str] = {}  # by the caller's id, where it was replaced by nine characters
        self._taken: set[str] = set()

    def choose(self, given: str, name: str) -> str:
        number = next(self._numbers)
        if self._style == "named":
            return given if given.startswith(f"functions.{name}:") else f"functions.{name}:{number}"
        if given and self._style == "any":
            self._taken.add(given)
            return given
        if given in self._chosen:
            return self._chosen[given]
        id = given
        seed = (given or f"call {number}").encode(errors="surrogatepass")
        while not _NINE_CHARACTERS.fullmatch(id) or id in self._taken:
            seed = hashlib.sha256(seed).digest()
            id = base64.b64encode(seed).decode()[:9]
        self._taken.add(id)
        if given:
            self._chosen[given] = id
        return id


def _match(
    calls: Sequence[Call], results: Sequence[CheckedMessage], earlier_ids: Mapping[str, object]
) -> dict[int, int]:
    """Maps each call's position to that of its result. They match by id, or else by name, or else by order."""
    matched: dict[int, int] = {}

    def pair(key_of_call: Callable[[Call], str], keys_of_results: Mapping[int, str]) -> None:
        waiting: dict[str, deque[int]] = defaultdict(deque)
        for position, call in enumerate(calls):
            if position not in matched:
                waiting[key_of_call(call)].append(position)
        used = set(matched.values())
        for position, key in keys_of_results.items():
            if position not in used and waiting.get(key):
                matched[waiting[key].popleft()] = position

    ids = {position: _given_id(result, "tool_call_id") for position, result in enumerate(results)}
    pair(lambda call: _given_id(call, "id"), {position: id for position, id in ids.items() if id})
    if len(matched) < min(len(calls), len(results)):
        known = {_given_id(call, "id") for call in calls}
        unknown = [position for position, id in ids.items() if not id or not (id in known or id in earlier_ids)]
        pair(lambda call: call["function"]["name"], {at: str(results[at].get("name")) for at in unknown})
        pair(lambda call: "", dict.fromkeys(unknown, ""))
    return matched


class CallFitter:
    """Fits the tool calls and results of one conversation, from its start to its end."""

    def __init__(self, support: TemplateSupport, write_calls: WriteCalls) -> None:
        self._support = support
        self._write_calls = write_calls
        self._ids = _Ids(support.ids)
        self._earlier: dict[str, Call] = {}  # the calls so far, by the caller's id

    def fit(self, messages: Sequence[CheckedMessage]) -> list[CheckedMessage]:
        fitted: list[CheckedMessage] = []
        start = 0
        while start < len(messages):
            pause()
            message = messages[start]
            end = start + 1
            if "tool_calls" in message or message["role"] == "tool":
                while end < len(messages) and messages[end]["role"] == "tool":
                    end += 1
            if "tool_calls" in message:
                fitted += self._exchange(message, messages[start + 1 : end])
            elif message["role"] == "tool":
                fitted += _kept_or_written(self._linked_strays(messages[start:end]), self._support.stray_results)
            else:
                fitted.append(message)
            start = end
        return fitted

    def _exchange(self, message: CheckedMessage, results: Sequence[CheckedMessage]) -> list[CheckedMessage]:
        """Fits a message that has calls, and the results straight after it."""
        support = self._support
        calls = message["tool_calls"] = list(map(_wrapped_call, message["tool_calls"]))
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        matched = _match(calls, results, self._earlier)
        self._name_calls(calls)
        for call_position, position in matched.items():
            self._link(results[position], calls[call_position])
        places = sorted(matched.values())
        strays = self._linked_strays([results[place] for place in sorted(set(range(len(results))) - set(places))])
        arranged = list(results)
        if support.ids == "unread":  # The model can then match results to calls only by their order.
            for place, call_position in zip(places, sorted(matched), strict=True):
                arranged[place] = results[matched[call_position]]

        has_place_for_content = support.content_beside_calls or support.call_opening is not None
        if not support.calls or (message["content"] and not has_place_for_content):
            return [self._written(message), *_kept_or_written(arranged, support.stray_results)]
        for call in calls:
            call["function"]["arguments"] = self._arguments(call["function"]["arguments"])
        if message["content"] and not support.reasoning_beside_both:
            message["content"] = joined(message.pop("thinking", ""), message["content"])
        if len(calls) > 1 and not support.several_calls:
            answers = {call_position: results[position] for call_position, position in matched.items()}
            return [*self._one_call_each(message, answers), *_kept_or_written(strays, support.stray_results)]
        if support.results and not support.stray_results:
            return [message, *(arranged[place] for place in places), *_kept_or_written(strays, False)]
        return [message, *_kept_or_written(arranged, support.results)]

    def _one_call_each(self, message: CheckedMessage, answers: Mapping[int, CheckedMessage]) -> list[CheckedMessage]:
        """Gives each call a message, followed by its result. `answers` are by the call's position."""
        fitted = []
        for position, call in enumerate(message["tool_calls"]):
            asking = new_message("assistant", "") if position else message
            asking["tool_calls"] = [call]
            fitted.append(asking)
            if position in answers:
                fitted += _kept_or_written([answers[position]], self._support.results)
        return fitted

    def _name_calls(self, calls: Sequence[Call]) -> None:
        """Gives each call an id that the template accepts, and that no other call in its message has."""
        seen = set()
        for call in calls:
            given = _given_id(call, "id")
            if self._support.ids != "unread":
                call["id"] = self._ids.choose("" if given in seen else given, call["function"]["name"])
            if given:
                seen.add(given)
                self._earlier[given] = call

    def _link(self, result: CheckedMessage, call: Call) -> None:
        result.setdefault("name", call["function"]["name"])
        if "id" in call:
            result["tool_call_id"] = call["id"]

    def _arguments(self, arguments: Mapping[str, Any] | str) -> Mapping[str, Any] | str:
        if isinstance(arguments, str):
            return arguments if self._support.text_arguments else _as_object(arguments)
        return arguments if self._support.object_arguments else json_text(arguments, "messages")

    def _written(self, message: CheckedMessage) -> CheckedMessage:
        """Moves a message's calls into its content, in the model's own syntax."""
        functions = [call["function"] for call in message.pop("tool_calls")]
        calls = [ToolCall(each["name"], json_text(_as_object(each["arguments"]), "messages")) for each in functions]
        try:
            written = self._write_calls(calls)
        except RecursionError:
            raise InvalidRequestError(
                "messages", "messages have a call whose arguments are nested too deeply"
            ) from None
        message["content"] = joined(message["content"], written, separator="\n")
        return message

    def _linked_strays(self, results: Sequence[CheckedMessage]) -> Sequence[CheckedMessage]:
        """Links results that do not come straight after their calls. They may have no call at all."""
        for result in results:
            given = _given_id(result, "tool_call_id")
            if given in self._earlier:
                self._link(result, self._earlier[given])
            elif self._support.ids != "unread":
                result["tool_call_id"] = self._ids.choose(given, str(result.get("name", "")))
        return results


def _kept_or_written(results: Sequence[CheckedMessage], is_shown: bool) -> Sequence[CheckedMessage]:
    """Writes results into one user message, unless the template shows them."""
    return results if is_shown or not results else [new_message("user", joined(*map(_result_text, results)))]


def _result_text(result: CheckedMessage) -> str:
    tool = f"The tool {result['name']}" if "name" in result else "A tool"
    return f"{tool} returned:\n{result['content']}"
