"""The interface of a syntax of tool calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from jax_engine.core.events import ToolCall
from jax_engine.text.grammar.notation import Notation
from jax_engine.text.tools.grammar import AnswerGrammar
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading

FENCES = ("```json", "```")
NAME = re.compile(r"""[^\n<>(){}\[\]"'`\\]+""")  # where no quotes surround it

# Reports the calls that have been read. All the text so far is then theirs, and cannot become content.
Accept = Callable[[Sequence[ToolCall]], None]


def is_plain_name(name: str) -> bool:
    return bool(NAME.fullmatch(name)) and " " not in name


class ToolSyntax(ABC):
    """One way to write tool calls."""

    notation = Notation("json")
    turn_ends: tuple[str, ...] = ()
    may_be_bare = False  # whether calls that begin the answer need no opener

    @property
    @abstractmethod
    def openers(self) -> tuple[str, ...]:
        """The markers that begin calls anywhere in the content. None may be a part of another."""

    @property
    def usual_openers(self) -> tuple[str, ...]:
        """The openers that are not slips."""
        return self.openers

    @property
    @abstractmethod
    def opens_each_call(self) -> bool:
        """Whether a second call has an opener of its own, rather than a place in a list."""

    @property
    @abstractmethod
    def markers(self) -> tuple[str, ...]:
        """All the syntax's tags. They may be or hold special tokens."""

    def can_name(self, name: str) -> bool:
        return is_plain_name(name)

    def bare_openers(self, offer: Offer) -> tuple[str, ...]:
        """The texts at the start of an answer that may begin calls with no opener."""
        return ()

    def line_openers(self, offer: Offer) -> tuple[str, ...]:
        """The texts, each with a line break first, that may begin calls with no opener after some content."""
        return ()

    @abstractmethod
    def read(self, reader: Reader, offer: Offer, accept: Accept) -> Reading[None]:
        """Reads from an opener to the end of its calls. Raises a ValueError at one that is malformed or cut off."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> str:
        """Only the markers count as the template's text. Arguments that are not a JSON object stay as they are."""

    @abstractmethod
    def rules(self, grammar: AnswerGrammar) -> dict[str, str]:
        """Returns the Lark for what follows each opener."""

    def bare_rules(self, grammar: AnswerGrammar) -> dict[str, str]:
        """Returns the Lark for what follows each text that begins calls with no opener."""
        return {}
