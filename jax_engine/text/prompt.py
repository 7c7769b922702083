"""From a caller's prompt to its token ids, at a cost that the context bounds."""

from collections.abc import Sequence

from jax_engine.core.checks import InvalidRequestError
from jax_engine.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._tokenizer, self._max_model_len = tokenizer, max_model_len
        self._longest_text = max_model_len * max(map(len, tokenizer.get_vocab()))

    def encode(self, prompt: Prompt, field: str, add_special_tokens: bool, keep: int | None = None) -> Sequence[int]:
        """`keep` is the most tokens to keep, from the end. Text that could not fit is never tokenised."""
        if isinstance(prompt, str):
            text = prompt[-self._longest_text :] if keep else prompt
            if len(text) > self._longest_text:
                raise InvalidRequestError(
                    field,
                    f"This model's maximum context length is {self._max_model_len} tokens, "
                    f"which cannot hold the {len(text)} characters in {field}",
                )
            try:
                prompt = self._tokenizer.encode(text, add_special_tokens)
            except ValueError as error:
                raise InvalidRequestError(field, f"{field}: {error}") from None
        return prompt[-keep:] if keep else prompt
