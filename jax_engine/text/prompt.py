"""Turns a caller's prompt into token ids. The context length bounds the work, however long the prompt is."""

from collections.abc import Sequence, Sized

from jax_engine.core import checks
from jax_engine.core.checks import PromptTooLongError
from jax_engine.media.reader import ImageReader, PendingImage
from jax_engine.text import pieces
from jax_engine.text.chat_template import RenderedChat
from jax_engine.text.image_tokens import ImageTokens
from jax_engine.text.template_program import TextLimit
from jax_engine.text.tokenizer import Tokenizer, check_unicode

Prompt = str | RenderedChat | Sequence[int]
_AddedTokens = tuple[Sequence[int], Sequence[int]]  # the special tokens before a text, and after it

_MAX_CHARACTERS_PER_TOKEN = 16  # Prose has about four, and indented code or a table up to eight.
_MIN_CHARACTER_LIMIT = 2**20
_BOS_CHARACTERS = 256  # enough to spell a BOS


class PromptEncoder:
    """Tokenises prompts, and refuses or truncates those that are too long."""

    def __init__(
        self, tokenizer: Tokenizer, max_model_len: int, most_tokens: int = 0, images: ImageReader | None = None
    ) -> None:
        """`most_tokens` lets a text be longer than the context, for a caller who only wants its tokens."""
        self._tokenizer = tokenizer
        self.images = images or ImageReader()
        self.most_tokens = max(most_tokens, max_model_len)
        characters = max(self.most_tokens * _MAX_CHARACTERS_PER_TOKEN, _MIN_CHARACTER_LIMIT)
        self.limit = TextLimit(characters, max_model_len)

    def check_count(self, messages: object) -> None:
        """Refuses more messages than the context has tokens, before any work is spent on them."""
        if isinstance(messages, Sized) and len(messages) > self.most_tokens:
            raise self._refusal("messages", f"which cannot hold {len(messages)} messages")

    def encode(
        self,
        prompt: Prompt,
        field: str,
        add_special_tokens: bool,
        keep: int | None = None,
        images: Sequence[PendingImage] = (),
    ) -> Sequence[int]:
        """Returns the prompt's token ids. `field` names the prompt, for errors.

        With `keep`, only that many tokens are kept, from the end. A BOS and other added tokens stay in their places.

        The prompt has a placeholder for each of `images`, or a chat for each of its own, which becomes the image's
        tokens. Truncation keeps an image whole or not at all.
        """
        if isinstance(prompt, RenderedChat):
            images = prompt.images
        if not images:
            return self._encode(prompt, field, add_special_tokens, keep)
        image_tokens = ImageTokens(self._tokenizer, self.images.require_processor(field).markers, images, field)
        if isinstance(prompt, str | RenderedChat):
            short = self._encode(image_tokens.in_text(prompt), field, add_special_tokens, keep)
            if not keep:
                self._check_length(len(short) + image_tokens.repeats, field)
            tokens: Sequence[int] = image_tokens.repeated(short)
        else:
            tokens = image_tokens.in_ids(prompt)
        if keep and len(tokens) >= keep:
            leading = self._leading_bos(prompt, tokens)
            end = self._truncated(tokens, leading, keep)[len(leading) :]
            tokens = [*leading, *image_tokens.without_cut_image(end)]
        self._check_length(len(tokens), field)
        return tokens

    def _check_length(self, count: int, field: str) -> None:
        """The validator would refuse such a prompt too, but only after its images had been decoded."""
        if count > self.most_tokens:
            raise self._refusal(field, f"and there are {count} in {field} with its images", count)

    def _encode(self, prompt: Prompt, field: str, add_special_tokens: bool, keep: int | None) -> Sequence[int]:
        if not isinstance(prompt, str | RenderedChat):
            return self._truncated(prompt, self._leading_bos(prompt, prompt), keep) if keep else prompt
        text = prompt if isinstance(prompt, str) else prompt.text
        if len(text) > self.limit.characters and not keep:
            raise self.limit.refusal(field)
        check_unicode(field, text)
        added = self._tokenizer.added_special_tokens if add_special_tokens else ((), ())
        try:
            return (
                self._encode_truncated(prompt, field, added, keep) if keep else self._encode_whole(prompt, field, added)
            )
        except pieces.UnbrokenTextError:
            reason = f"and a prompt may run on for at most {pieces.MAX_UNBROKEN_BYTES} bytes without a break"
            raise self._refusal(field, reason) from None

    def _encode_whole(self, prompt: str | RenderedChat, field: str, added: _AddedTokens) -> Sequence[int]:
        ids, is_whole = pieces.encode_start(*self._encodable(prompt), self.most_tokens)
        before, after = added
        tokens = [*before, *ids, *after]
        if len(tokens) <= self.most_tokens:
            return tokens
        count = len(tokens) if is_whole else f"more than {self.most_tokens}"
        reason = f"and there are {count} in {field}"
        if self.most_tokens > self.limit.max_model_len:
            reason = f"at most {self.most_tokens} can be counted, {reason}"
        raise self._refusal(field, reason, len(tokens))

    def _encode_truncated(
        self, prompt: str | RenderedChat, field: str, added: _AddedTokens, keep: int
    ) -> Sequence[int]:
        before, after = added
        checks.integer("truncate_prompt_tokens", keep, len(before) + len(after), self.most_tokens)
        encode, text = self._encodable(prompt)
        ids, is_whole = pieces.encode_end(encode, text, keep + 1, self.limit.characters)
        if not is_whole and len(ids) <= keep:
            raise self.limit.refusal(field)
        leading = before or self._leading_bos(prompt, encode(text[:_BOS_CHARACTERS]))
        return self._truncated([*before, *ids, *after], leading, keep)

    def _encodable(self, prompt: str | RenderedChat) -> tuple[pieces.Encode, str]:
        """Returns the text to tokenise, and a function that tokenises any part of it."""
        if isinstance(prompt, str):
            return self._tokenizer.encode_piece, prompt
        encoder = self._tokenizer.marker_encoder(prompt.template)
        return encoder.encode, encoder.with_stand_ins(prompt.text, prompt.template_text)

    def _leading_bos(self, prompt: Prompt, start: Sequence[int]) -> Sequence[int]:
        """Returns the BOS that the prompt itself begins with, if truncation should keep it.

        SmolLM2's BOS is also its turn marker, so keeping it would turn the next word into a role. A BOS therefore
        counts only if the tokenizer adds it or the template writes `bos_token`.
        """
        leading = self._tokenizer.added_special_tokens[0]
        bos = self._tokenizer.bos_token_id
        if not leading and bos is not None and isinstance(prompt, RenderedChat) and "bos_token" in prompt.template:
            leading = (bos,)
        return leading if tuple(start[: len(leading)]) == leading else ()

    @staticmethod
    def _truncated(tokens: Sequence[int], leading: Sequence[int], keep: int) -> Sequence[int]:
        if len(tokens) <= keep:
            return tokens
        return [*leading, *tokens[len(tokens) - keep + len(leading) :]][:keep]

    def _refusal(self, field: str, reason: str, tokens: int | None = None) -> PromptTooLongError:
        return PromptTooLongError(
            field,
            f"This model's maximum context length is {self.limit.max_model_len} tokens, {reason}; shorten {field}",
            self.limit.max_model_len,
            tokens,
        )
