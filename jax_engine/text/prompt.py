"""From a caller's prompt to its token ids, at a cost that the context bounds."""

from collections.abc import Sequence, Sized

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.text import pieces
from jax_engine.text.chat_template import ChatInput, RenderedChat
from jax_engine.text.template_program import TextLimit
from jax_engine.text.tokenizer import Tokenizer, check_unicode

Prompt = str | RenderedChat | Sequence[int]
_Added = tuple[Sequence[int], Sequence[int]]  # the special tokens before a text, and after it

_CHARACTERS_A_TOKEN = 16  # Prose has about four, and indented code or a table up to eight.
_CHARACTERS_FOR_ANY_CONTEXT = 2**20
_OPENING_CHARACTERS = 256  # enough to spell a BOS


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, max_model_len: int, most_tokens: int = 0) -> None:
        """`most_tokens` lets a text be longer than the context, for a caller who only counts it."""
        self._tokenizer = tokenizer
        self.most_tokens = max(most_tokens, max_model_len)
        characters = max(self.most_tokens * _CHARACTERS_A_TOKEN, _CHARACTERS_FOR_ANY_CONTEXT)
        self.limit = TextLimit(characters, max_model_len)

    def render(self, chat: ChatInput, truncates: bool = False) -> RenderedChat:
        if not truncates and isinstance(chat.messages, Sized) and len(chat.messages) > self.most_tokens:
            raise self._refusal("messages", f"which cannot hold {len(chat.messages)} messages")
        return self._tokenizer.render(chat, self.limit)

    def encode(self, prompt: Prompt, field: str, add_special_tokens: bool, keep: int | None = None) -> Sequence[int]:
        """`keep` is the most tokens to keep. They are the last ones, but a BOS and the like stay in their places."""
        if not isinstance(prompt, str | RenderedChat):
            return self._truncated(prompt, self._opening(prompt, prompt), keep) if keep else prompt
        text = prompt if isinstance(prompt, str) else prompt.text
        if len(text) > self.limit.characters and not keep:
            raise self.limit.refusal(field)
        check_unicode(field, text)
        added = self._tokenizer.added_around if add_special_tokens else ((), ())
        try:
            return self._last(prompt, field, added, keep) if keep else self._whole(prompt, field, added)
        except pieces.UnbrokenTextError:
            fault = f"and a prompt may run on for at most {pieces.MAX_UNBROKEN_BYTES} bytes without a break"
            raise self._refusal(field, fault) from None

    def _whole(self, prompt: str | RenderedChat, field: str, added: _Added) -> Sequence[int]:
        ids, is_whole = pieces.encode_start(*self._encodable(prompt), self.most_tokens)
        tokens = [*added[0], *ids, *added[1]]
        if len(tokens) <= self.most_tokens:
            return tokens
        fault = f"and there are {len(tokens) if is_whole else f'more than {self.most_tokens}'} in {field}"
        if self.most_tokens > self.limit.max_model_len:
            fault = f"at most {self.most_tokens} can be counted, {fault}"
        raise self._refusal(field, fault)

    def _last(self, prompt: str | RenderedChat, field: str, added: _Added, keep: int) -> Sequence[int]:
        before, after = added
        checks.integer("truncate_prompt_tokens", keep, len(before) + len(after), self.most_tokens)
        encode, text = self._encodable(prompt)
        ids, is_whole = pieces.encode_end(encode, text, keep + 1, self.limit.characters)
        if not is_whole and len(ids) <= keep:
            raise self.limit.refusal(field)
        opening = before or self._opening(prompt, encode(text[:_OPENING_CHARACTERS]))
        return self._truncated([*before, *ids, *after], opening, keep)

    def _encodable(self, prompt: str | RenderedChat) -> tuple[pieces.Encode, str]:
        """The function that tokenises a text or any part of it, and that text."""
        if isinstance(prompt, str):
            return self._tokenizer.encode_piece, prompt
        encoder = self._tokenizer.marker_encoder(prompt.template)
        return encoder.encode, encoder.with_stand_ins(prompt.text, prompt.own)

    def _opening(self, prompt: Prompt, start: Sequence[int]) -> Sequence[int]:
        """The BOS that a prompt brings itself. SmolLM2's is its turn marker, and would make a role of the text."""
        opening, bos = self._tokenizer.added_around[0], self._tokenizer.bos_token_id
        if not opening and bos is not None and isinstance(prompt, RenderedChat) and "bos_token" in prompt.template:
            opening = (bos,)
        return opening if tuple(start[: len(opening)]) == opening else ()

    @staticmethod
    def _truncated(tokens: Sequence[int], opening: Sequence[int], keep: int) -> Sequence[int]:
        if len(tokens) <= keep:
            return tokens
        return [*opening, *tokens[len(tokens) - keep + len(opening) :]][:keep]

    def _refusal(self, field: str, fault: str) -> InvalidRequestError:
        return InvalidRequestError(
            field, f"This model's maximum context length is {self.limit.max_model_len} tokens, {fault}; shorten {field}"
        )
