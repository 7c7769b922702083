"""Carries text past a template that would drop or refuse it. The template sees a secret tag, which is then replaced."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from jax_engine.text.authored import template_text
from jax_engine.text.chat_template import RenderedChat
from jax_engine.text.messages import CheckedMessage

_MARKER_START = "<|"


class HiddenTexts:
    """The texts that have been taken out of one conversation."""

    def __init__(self) -> None:
        self._secret = secrets.token_hex(12)
        self._texts: dict[str, tuple[str, int]] = {}  # by tag, with how many characters before the tag each belongs

    def _tag(self, text: str, distance: int = 0) -> str:
        tag = f"{self._secret}{len(self._texts):08}"
        self._texts[tag] = (text, distance)
        return tag

    def move_before_calls(self, message: CheckedMessage, opening: str) -> None:
        """Keeps the content beside calls where the model wrote it. `opening` lies between it and the first name.

        It cannot be a message of its own, since Mistral's templates would then refuse the order of the roles.
        """
        function = message["tool_calls"][0]["function"]
        line_break = "\n" if opening.startswith("{") else ""  # A call with no marker must begin a line.
        function["name"] = self._tag(message["content"] + line_break, len(opening)) + function["name"]
        message["content"] = ""

    def hide_spelt_markers(self, messages: Sequence[CheckedMessage]) -> bool:
        """gpt-oss refuses an answer that spells its markers, though here they stay text. Returns whether any did."""
        count = len(self._texts)
        for message in messages:
            for key in ("content", "thinking") if message["role"] == "assistant" else ():
                if isinstance(text := message.get(key), str) and _MARKER_START in text:
                    message[key] = self._tag(text)
        return len(self._texts) > count

    def put_back(self, prompt: RenderedChat) -> RenderedChat:
        if not self._texts:
            return prompt
        remaining = dict(self._texts)
        texts = []
        template_texts = []
        end = 0
        for tag in re.finditer(self._secret + r"\d{8}", prompt.text):
            text, distance = remaining.pop(tag[0], ("", 0))  # A template may name a call again beside its result.
            before = slice(end, max(tag.start() - distance, end))
            after = slice(before.stop, tag.start())
            texts += [prompt.text[before], text, prompt.text[after]]
            template_texts += [prompt.template_text[before], template_text(text), prompt.template_text[after]]
            end = tag.end()
        texts.append(prompt.text[end:])
        template_texts.append(prompt.template_text[end:])
        return replace(prompt, text="".join(texts), template_text="".join(template_texts))
