"""Builds chat messages from a history that comes in pieces: the items of a response, or the blocks of messages."""

from dataclasses import dataclass, field

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.serve.protocols.bodies import Json
from jax_engine.text.conversation import MAX_MESSAGES, MAX_TOOLS

MAX_PIECES = 4 * MAX_MESSAGES  # A turn may be several items or blocks.


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    tool_call_id: str = ""

    def message(self) -> Json:
        """Templates test whether a key is present, so empty values are left out."""
        pause()
        reasoning = "\n".join(self.reasoning)
        optional = {"tool_calls": self.tool_calls, "tool_call_id": self.tool_call_id}
        optional |= {"reasoning": reasoning, "reasoning_content": reasoning}
        content = ("\n\n" if self.role == "system" else "\n").join(self.texts)
        return {"role": self.role, "content": content, **{key: value for key, value in optional.items() if value}}


class Transcript:
    """Neighbouring pieces from the assistant are one turn, as are the leading instructions."""

    def __init__(self) -> None:
        self.ids: list[str] = []  # those in the history that this server may have issued, oldest first
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        is_instruction = role in ("system", "developer")
        if not text and role != "user":
            return
        if role == "assistant":
            self._assistant().texts.append(text)
        elif is_instruction and not self._turns:
            self._turns.append(_Turn("system", [text]))
        elif is_instruction and len(self._turns) == 1 and self._turns[0].role == "system":
            self._turns[0].texts.append(text)
        else:
            self._turns.append(_Turn(role, [text]))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant().reasoning.append(text)

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        self.ids.append(id)
        function = {"name": name, "arguments": arguments}
        self._assistant().tool_calls.append({"id": id, "type": "function", "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], tool_call_id=call_id))

    def messages(self, field: str) -> list[Json]:
        """`field` is the protocol's name for the history."""
        if not 0 < len(self._turns) <= MAX_MESSAGES:
            raise InvalidRequestError(field, f"{field} must make 1 to {MAX_MESSAGES} messages, not {len(self._turns)}")
        if any(len(turn.tool_calls) > MAX_TOOLS for turn in self._turns):
            raise InvalidRequestError(field, f"{field} may have at most {MAX_TOOLS} tool calls in one turn")
        return [turn.message() for turn in self._turns]

    def _assistant(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        return self._turns[-1]
