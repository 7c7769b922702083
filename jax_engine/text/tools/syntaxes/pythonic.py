"""Calls that are a Python list of function calls with keyword arguments, as LFM2 and Llama 4 write them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from jax_engine.core.events import ToolCall
from jax_engine.text.authored import by_template, concatenate
from jax_engine.text.grammar.notation import BARE_KEY, Notation
from jax_engine.text.tools.grammar import AnswerGrammar
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.syntaxes.framed import argument_object
from jax_engine.text.tools.syntaxes.syntax import NAME, Accept, ToolSyntax
from jax_engine.text.tools.values import parse_value, read_bracketed

_JSON_WORD = re.compile(r'"(?:[^"\\]++|\\.)*+"|true|false|null')
_IN_PYTHON = {"true": "True", "false": "False", "null": "None"}


def _call_text(call: ToolCall) -> str:
    if (arguments := argument_object(call)) is None:
        return f"{call.name}({call.arguments})"
    items = []
    for key, value in arguments.items():
        literal = _JSON_WORD.sub(lambda word: _IN_PYTHON.get(word[0], word[0]), json.dumps(value, ensure_ascii=False))
        items.append(f"{key if re.fullmatch(BARE_KEY, key) else json.dumps(key, ensure_ascii=False)}={literal}")
    return f"{call.name}({', '.join(items)})"


@dataclass(frozen=True)
class Pythonic(ToolSyntax):
    """The arguments are literals."""

    opener: str
    closer: str
    may_be_bare: bool = False
    turn_ends: tuple[str, ...] = ()

    notation = Notation("python")
    opens_each_call = False

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener,)

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def bare_openers(self, offer: Offer) -> tuple[str, ...]:
        content_may_be_list = offer.schema is not None and offer.schema.get("type") != "object"
        return ("[",) if self.may_be_bare and not content_may_be_list else ()

    def read(self, reader: Reader, offer: Offer, accept: Accept) -> Reading[None]:
        is_bare = not (yield from reader.read_marker(self.opener))
        yield from reader.read_spaces()
        is_list = yield from reader.read_marker("[")
        if not offer.is_constrained:
            yield from reader.read_spaces()
        name = yield from reader.read_while(NAME)
        if is_bare and not (name in offer.tools and (yield from reader.peek("("))):
            return  # It is ordinary text.
        calls = [(yield from self._read_call(reader, offer, name))]
        while not (is_list and (yield from reader.read_marker("]"))):
            if (yield from reader.peek(self.closer)) or (yield from offer.has_finished(reader)):
                break
            calls.append((yield from self._read_call(reader, offer, (yield from reader.read_while(NAME)))))
        accept(calls)
        yield from reader.read_spaces()
        if (yield from reader.read_closer(self.closer)):
            accept(())

    def _read_call(self, reader: Reader, offer: Offer, name: str) -> Reading[ToolCall]:
        text, missing = yield from read_bracketed(reader, self.markers)
        if missing or text[0] != "(":
            raise ValueError("the arguments are not in parentheses")
        yield from reader.skip(",")
        return offer.call(name.strip(), parse_value(f"{{{text[1:-1]}}}"))

    def can_name(self, name: str) -> bool:
        return super().can_name(name) and "," not in name

    def write(self, calls: Sequence[ToolCall]) -> str:
        text = f"[{', '.join(map(_call_text, calls))}]"
        return text if self.may_be_bare else concatenate([by_template(self.opener), text, by_template(self.closer)])

    def rules(self, grammar: AnswerGrammar) -> dict[str, str]:
        return {self.opener: f'"[" {self._call(grammar)} {self._rest(grammar)} {grammar.literal(self.closer)}'}

    def bare_rules(self, grammar: AnswerGrammar) -> dict[str, str]:
        """Much ordinary text begins with a bracket, so a call begins only after a tool's name."""
        if not self.bare_openers(grammar.offer):
            return {}
        rest = self._rest(grammar)
        return {f"[{name}(": f'{grammar.arguments(name)} ")" {rest}' for name in grammar.offer.tools}

    def _call(self, grammar: AnswerGrammar) -> str:
        return grammar.rule(grammar.named_arguments('"("') + ' ")"')

    def _rest(self, grammar: AnswerGrammar) -> str:
        """What follows the first call."""
        return grammar.rule(f'(", " {self._call(grammar)})* "]"' if grammar.offer.many else '"]"')


PYTHONIC = Pythonic("<|python_start|>", "<|python_end|>", may_be_bare=True, turn_ends=("<|eom_id|>", "<|eom|>"))
LFM2 = Pythonic("<|tool_call_start|>", "<|tool_call_end|>")
