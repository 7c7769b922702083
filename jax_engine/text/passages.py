"""Tokenises texts and pairs of texts for a model that pools. Truncation cuts the text, and keeps the special tokens."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from jax_engine.core.checks import InvalidRequestError, PromptTooLongError
from jax_engine.text import pieces
from jax_engine.text.prompt import PromptEncoder
from jax_engine.text.tokenizer import Tokenizer, check_unicode, is_unicode

Side = Literal["left", "right"]  # the end of a text that truncation cuts

_BATCH_CHARACTERS = 2**18  # Tokenising takes about 100 bytes for each character.
_BATCH_TEXTS = 1024
_SHORT_CHARACTERS = 2**14  # A longer text is read in pieces, and only as far as it is needed.


class Passage(NamedTuple):
    """A text's own tokens, with no special ones."""

    ids: list[int]
    is_whole: bool = True  # Otherwise these are only the tokens at one end, but more than the model takes.


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps. If both are cut, an odd token goes to the longer, or to the second."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


class PassageEncoder:
    """One call's rules for length. With `keep`, a longer text is cut to so many tokens; otherwise it is refused."""

    def __init__(
        self, tokenizer: Tokenizer, max_model_len: int, keep: int | None, side: Side, add_special_tokens: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._max_characters = PromptEncoder(tokenizer, max_model_len).limit.characters
        self._keep = keep
        self._side = side
        self._added = tokenizer.added_special_tokens if add_special_tokens else ((), ())

    def passages(self, texts: Sequence[str], field: str) -> Iterator[Passage]:
        """Yields the tokens of each text. Short texts are tokenised many at a time, which uses all the cores."""
        batch: list[str] = []
        characters = 0
        for text in texts:
            is_short = len(text) <= _SHORT_CHARACTERS and (text.isascii() or is_unicode(text))
            if not is_short or characters > _BATCH_CHARACTERS or len(batch) == _BATCH_TEXTS:
                yield from map(Passage, self._tokenizer.encode_pieces(batch))
                batch = []
                characters = 0
            if is_short:
                batch.append(text)
                characters += len(text)
            else:
                yield self._long_passage(text, field)
        yield from map(Passage, self._tokenizer.encode_pieces(batch))

    def single(self, passage: Passage, field: str) -> list[int]:
        before, after = self._added
        room = self._room(len(before) + len(after), [passage], field)
        return [*before, *self._cut(passage.ids, room), *after]

    def pair(self, first: Passage, second: Passage, field: str) -> tuple[list[int], int | None]:
        """Returns the tokens, and the position from which they have the second token type, if any do."""
        before, between, after, typed_between = self._tokenizer.pair_frame
        room = self._room(len(before) + len(between) + len(after), [first, second], field)
        first_room, second_room = _longest_first(len(first.ids), len(second.ids), room)
        start = [*before, *self._cut(first.ids, first_room), *between]
        second_segment = None if typed_between is None else len(start) - typed_between
        return [*start, *self._cut(second.ids, second_room), *after], second_segment

    def truncated(self, ids: list[int]) -> list[int]:
        """Cuts a caller's own tokens. Special tokens stay if they are where the tokenizer would have put them."""
        before, after = self._tokenizer.added_special_tokens
        if self._keep is None or len(ids) <= self._keep:
            return ids
        before = before if tuple(ids[: len(before)]) == before else ()
        after = after if tuple(ids[len(ids) - len(after) :]) == after else ()
        room = self._room(len(before) + len(after), [], "")
        return [*before, *self._cut(ids[len(before) : len(ids) - len(after)], room), *after]

    def instruction_length(self, instruction: str) -> int:
        """How many of a text's first tokens are its instruction's, counted as sentence-transformers counts them."""
        before, after = self._added
        tokens = [*before, *self._tokenizer.encode_piece(instruction), *after]
        return len(tokens) - bool(tokens and tokens[-1] in self._tokenizer.special_token_ids())

    def _long_passage(self, text: str, field: str) -> Passage:
        encode = self._tokenizer.encode_piece
        if len(text) > self._max_characters and self._keep is None:
            raise self._refusal(field, f"and there are {len(text)} characters in {field}")
        check_unicode(field, text)
        try:
            if self._keep is not None and self._side == "left":
                ids, is_whole = pieces.encode_end(encode, text, self._max_model_len + 1, self._max_characters)
            else:
                ids, is_whole = pieces.encode_start(encode, text[: self._max_characters], self._max_model_len)
                is_whole &= len(text) <= self._max_characters
        except pieces.UnbrokenTextError:
            message = f"{field} runs on for more than {pieces.MAX_UNBROKEN_BYTES} bytes without a break"
            raise InvalidRequestError(field, message) from None
        if not is_whole and len(ids) <= self._max_model_len:
            message = f"{field} has too few tokens in the {self._max_characters} characters that truncation reads"
            raise InvalidRequestError(field, message)
        return Passage(ids, is_whole)

    def _room(self, special: int, passages: Sequence[Passage], field: str) -> int:
        """How many tokens the texts may have beside the special ones."""
        if self._keep is not None:
            if self._keep <= special:
                message = f"truncate_prompt_tokens must be more than the {special} special tokens, not {self._keep}"
                raise InvalidRequestError("truncate_prompt_tokens", message)
            return self._keep - special
        count = special + sum(len(passage.ids) for passage in passages)
        if count > self._max_model_len:
            shown = count if all(passage.is_whole for passage in passages) else f"more than {count}"
            place = f"{field} and its query" if len(passages) == 2 else field
            raise self._refusal(field, f"and there are {shown} in {place}", count)
        return self._max_model_len - special

    def _cut(self, ids: list[int], room: int) -> list[int]:
        return ids[:room] if self._side == "right" else ids[max(len(ids) - room, 0) :]

    def _refusal(self, field: str, reason: str, tokens: int | None = None) -> PromptTooLongError:
        advice = "shorten it, or set truncate_prompt_tokens to -1 to have it cut"
        message = f"This model's maximum context length is {self._max_model_len} tokens, {reason}; {advice}"
        return PromptTooLongError(field, message, self._max_model_len, tokens)
