"""Llama 3's calls: JSON objects with semicolons between them, which often have no opener.

Ordinary JSON may begin just as they do. So an object with no opener is a call only if it names a tool on offer, and
begins the answer or is among its last lines.
"""

import json
from collections.abc import Sequence

from jax_engine.core.events import ToolCall
from jax_engine.text.tools.grammar import AnswerGrammar
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.syntaxes.json_objects import OBJECT_START, object_text, read_objects, rest_of_object
from jax_engine.text.tools.syntaxes.syntax import FENCES, NAME, Accept, ToolSyntax
from jax_engine.text.tools.values import parse_value, read_bracketed

_KEY = "parameters"
_STARTS = (OBJECT_START, '{"type": "function", "name"')  # Llama copies the second from the list of tools.
_BEFORE_NAME = tuple(f'{start}: "' for start in _STARTS)
_AFTER_NAME = f', "{_KEY}": '  # It follows the name's closing quote.


class Llama(ToolSyntax):
    """Under a grammar, a call with no opener begins once a tool's name has been written, and ends the answer."""

    openers = markers = ("<|python_tag|>",)
    turn_ends = ("<|eom_id|>",)
    may_be_bare = True
    opens_each_call = False

    def can_name(self, name: str) -> bool:
        return bool(NAME.fullmatch(name))

    def bare_openers(self, offer: Offer) -> tuple[str, ...]:
        if offer.schema is not None:  # The content may begin in the same way.
            return ()
        return _BEFORE_NAME if offer.is_constrained else ("{", "[{")

    def line_openers(self, offer: Offer) -> tuple[str, ...]:
        return tuple(f"\n{start}" for start in (self.bare_openers(offer) if offer.is_constrained else _STARTS))

    def read(self, reader: Reader, offer: Offer, accept: Accept) -> Reading[None]:
        follows_text = yield from reader.read_marker("\n")
        if offer.is_constrained and (yield from reader.read_marker(*_BEFORE_NAME)):
            yield from self._read_from_name(reader, offer, accept)
        elif follows_text:
            calls: list[ToolCall] = []
            yield from self._read_objects(reader, offer, calls.extend)
            if (yield from offer.has_finished(reader)):  # Otherwise they were an example.
                accept(calls)
        else:
            yield from self._read_objects(reader, offer, accept)

    def _read_from_name(self, reader: Reader, offer: Offer, accept: Accept) -> Reading[None]:
        """Reads no further than the name unless the grammar has begun a call, since free text may hold a real one."""
        name = yield from reader.read_while(NAME)
        if not (name in offer.tools and (yield from reader.read_marker('"'))):
            return
        yield from reader.read_marker(_AFTER_NAME)
        arguments, _ = yield from read_bracketed(reader)
        if not (yield from reader.read_marker("}")):
            raise ValueError("the call has no end")
        accept([offer.call(name, parse_value(arguments))])
        if (yield from reader.read_marker(";")):
            yield from self._read_objects(reader, offer, accept)

    def _read_objects(self, reader: Reader, offer: Offer, accept: Accept) -> Reading[None]:
        is_bare = not (yield from reader.read_marker(*self.openers))
        yield from reader.skip(*FENCES)
        while True:
            accept((yield from read_objects(reader, offer, (), self.openers, bare=is_bare)))
            yield from reader.skip(";", ",", "}", "" if is_bare else "```")
            accept(())
            if not (yield from reader.peek("{")):
                return

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(object_text(call, _KEY) for call in calls)

    def rules(self, grammar: AnswerGrammar) -> dict[str, str]:
        return dict.fromkeys(self.openers, f"{self._call(grammar)} {self._further_calls(grammar)}")

    def bare_rules(self, grammar: AnswerGrammar) -> dict[str, str]:
        further = self._further_calls(grammar)
        return {
            f'{start}{name}"': grammar.rule(f'{json.dumps(_AFTER_NAME)} {grammar.arguments(name)} "}}" {further}')
            for start in self.bare_openers(grammar.offer)
            for name in grammar.offer.tools
        }

    def _call(self, grammar: AnswerGrammar) -> str:
        return f"{json.dumps(OBJECT_START)} {rest_of_object(grammar, _KEY)}"

    def _further_calls(self, grammar: AnswerGrammar) -> str:
        return grammar.rule(f'("; " {self._call(grammar)})*') if grammar.offer.many else ""


LLAMA = Llama()
