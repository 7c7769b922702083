"""Collects the Lark grammar of one answer. A format and its syntax say which rules it has.

llguidance's lexer is greedy, so free text would run on past any marker. A rule that is marked lazy ends at its first
match instead, but cannot hold a special token. Free text cannot hold one either, so it ends there anyway.
"""

import json
from collections.abc import Mapping

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.text.grammar.notation import Notation, pieces
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import SPACES

ANY_TEXT = "/(?s:.*)/"
LINE_BREAK = r'"\n"?'
LINE_BREAKS = r'("\n" | "\n\n")?'

_ANY_SPACES = f"({' | '.join(map(json.dumps, SPACES))})*"
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def _as_json(value: object, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(field, f"{field} cannot be written as JSON: {error}") from None


def _symbol(piece: str | int) -> str:
    return json.dumps(piece) if isinstance(piece, str) else f"<[{piece}]>"


def either(*options: str) -> str:
    return f"({' | '.join(options)})"


class AnswerGrammar:
    """Each method returns a Lark expression, and adds the rules that it needs."""

    def __init__(self, offer: Offer, notation: Notation, special_tokens: Mapping[str, int]) -> None:
        self.offer = offer
        self._notation = notation
        self._special_tokens = special_tokens
        self._rules: dict[tuple[str, bool], str] = {}  # the name of each rule, by its body and whether it is lazy
        self._terminals: list[str] = []
        self._arguments: dict[str, str] = {}  # by tool

    def lark(self, start: str) -> str:
        rules = [f"{name}{'[lazy]' * is_lazy}: {body}" for (body, is_lazy), name in self._rules.items()]
        return "\n".join([f"start: {start}", *rules, *self._terminals])

    def rule(self, body: str, is_lazy: bool = False) -> str:
        return self._rules.setdefault((body, is_lazy), f"rule_{len(self._rules)}")

    def literal(self, text: str) -> str:
        """A syntax's own text, in which a special token is that token."""
        return " ".join(map(_symbol, pieces(text, self._special_tokens)))

    def until(self, marker: str) -> str:
        """Free text up to and including a marker. The parser cannot tell how that was spelt, so every way counts."""
        spelt = self.rule(f"{ANY_TEXT} {json.dumps(marker)}", is_lazy=True)
        first, *rest = pieces(marker, self._special_tokens)
        if isinstance(first, int):
            return either(spelt, f"{ANY_TEXT} {self.literal(marker)}")
        if not rest:
            return spelt
        terminal = f"TEXT_{len(self._terminals)}"
        self._terminals.append(f"{terminal}: {ANY_TEXT} {json.dumps(first)}")
        return either(spelt, " ".join([terminal, *map(_symbol, rest)]))

    def at_start(self, marker: str) -> str:
        """A marker that means something only at the start of a text, or after whitespace there."""
        if not self.offer.has_free_text:
            return f"{LINE_BREAKS} {self.literal(marker)}"
        spelt = self.rule(f"{_ANY_SPACES} {json.dumps(marker)}", is_lazy=True)
        has_token = pieces(marker, self._special_tokens) != [marker]
        return either(spelt, f"{LINE_BREAKS} {self.literal(marker)}") if has_token else spelt

    def line(self) -> str:
        """Free text up to the end of its first line that is not blank."""
        return self.rule(rf'{ANY_TEXT} /[^ \t\r\n]/ {ANY_TEXT} "\n"', is_lazy=True)

    def after_line(self, marker: str) -> str:
        """A marker that begins a line, after `line`. With `until`, the lexer would follow many through all the text."""
        return self.rule(rf'({_ANY_SPACES} "\n")? {json.dumps(marker)}', is_lazy=True)

    def repeated(self, item: str, separator: str) -> str:
        """One item, or several if the answer may make several calls."""
        return f"{item} ({separator} {item})*" if self.offer.many else item

    def content(self) -> str:
        return self.rule(f"%json {_as_json(self.offer.schema, 'structured_outputs.json')}")

    def named_arguments(self, between: str) -> str:
        """Any tool's name, escaped as in a JSON string, then `between`, and then that tool's arguments."""
        between = self.rule(between) if between else ""
        names = {name: json.dumps(json.dumps(name, ensure_ascii=False)[1:-1]) for name in self.offer.tools}
        return self.rule(" | ".join(f"{lark} {between} {self.arguments(name)}" for name, lark in names.items()))

    def arguments(self, name: str) -> str:
        """Each tool's schema stands alone, so that its `$ref`s see only its own `$defs`. Loose tools share one rule."""
        if name not in self._arguments:
            tool = self.offer.tools[name]
            request: dict[str, object] = {"notation": self._notation._asdict(), "special_tokens": self._special_tokens}
            if tool.strict:
                schema = {"type": "object", **(tool.parameters or _NO_ARGUMENTS)}
                if schema["type"] != "object":
                    message = f"tools must take an object as parameters, and {shown(name)} does not"
                    raise InvalidRequestError("tools", message)
                request |= {"tool": name, "schema": schema}
            self._arguments[name] = self.rule(f"%arguments {_as_json(request, 'tools')}")
        return self._arguments[name]
