"""The interface of a model's format: how its answers are read, how its calls are written, and their grammar."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from jax_engine.core.events import ToolCall
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.grammar.notation import Notation
from jax_engine.text.tools.grammar import AnswerGrammar
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading


class CallWriter(Protocol):
    """Writes tool calls as one model does."""

    @property
    def notation(self) -> Notation: ...

    @property
    def turn_ends(self) -> tuple[str, ...]:
        """The tokens with which the model ends its turn to wait for results, if it does not use its usual one."""

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Only the markers count as the template's text. Arguments that are not a JSON object stay as they are."""


class ModelFormat(ABC):
    """How one model writes its answers."""

    @property
    @abstractmethod
    def tool_calls(self) -> CallWriter: ...

    @property
    def has_bare_values(self) -> bool:
        """Whether the parser needs the tools' schemas to tell the types of their arguments."""
        return self.tool_calls.notation.style == "tags"

    @abstractmethod
    def after(self, prompt: str, begun: str) -> "ModelFormat":
        """Returns the format of the text that follows this prompt, which ends with the part of the answer `begun`."""

    @abstractmethod
    def markers(self, offer: Offer) -> tuple[str, ...]:
        """The texts that mean something to the parser. Special tokens in them are not skipped."""

    @abstractmethod
    def content_opener(self) -> str:
        """The text to add to the prompt so that content comes next."""

    @abstractmethod
    def for_grammar(self, offer: Offer) -> "GrammarFormat | None":
        """Returns the format to use under a grammar, or None if no grammar can be written for this offer."""

    @abstractmethod
    def read(self, reader: Reader, offer: Offer, writer: EventWriter) -> Reading[None]:
        """Parses a whole answer. A tool call that is malformed or cut off is content, exactly as it was written."""


class GrammarFormat(ModelFormat):
    """A format that a grammar can enforce."""

    @abstractmethod
    def answer_rule(self, grammar: AnswerGrammar) -> str:
        """Returns the Lark for a whole answer."""


class AnswerParser:
    """Parses one answer as it streams, and passes what it finds to the writer."""

    def __init__(self, format: ModelFormat, offer: Offer, writer: EventWriter) -> None:
        self._reader = Reader()
        self._reading = format.read(self._reader, offer, writer)

    def push(self, text: str, last: bool, is_cut_off: bool = False) -> None:
        """`is_cut_off` says that the limit on tokens ended the text."""
        self._reader.add(text, last, is_cut_off)
        next(self._reading, None)
