"""Carries a conversation's images through the fitting of its messages, and through the template.

While messages are merged and rewritten, an image is a secret tag in its message's text. Where the template writes a
placeholder for an image part, the tag becomes such a part again. Anywhere else, as in a tool's result for some
templates, the tag passes through as text and we write the placeholder ourselves.
"""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.media.processors.processor import Markers
from jax_engine.text.chat_template import RenderedChat
from jax_engine.text.image_parts import is_image
from jax_engine.text.messages import CheckedMessage, is_reasoning, text_of

_TAG_DIGITS = 8


class TaggedImages:
    """The image parts that have been taken out of one conversation's messages."""

    def __init__(self, messages: Any) -> None:
        self._secret = secrets.token_hex(12)
        self._boundary = self._secret + "x" * _TAG_DIGITS  # between two text parts
        self.parts: list[tuple[Mapping[str, Any], str]] = []  # each with its field
        self._given_to_template: list[int] = []
        self.messages = messages  # They have not been validated, so whatever is malformed stays for that to refuse.
        if isinstance(messages, list | tuple):
            self.messages = [self._tagged(message, f"messages[{index}]") for index, message in enumerate(messages)]

    def _tagged(self, message: object, place: str) -> object:
        if not isinstance(message, Mapping) or not isinstance(content := message.get("content"), list):
            return message
        pause()
        images = {index for index, part in enumerate(content) if is_image(part, f"{place}.content[{index}]")}
        if not images:
            return message
        pieces: list[str] = []
        for index, part in enumerate(content):
            if index in images:
                pieces.append(f"{self._secret}{len(self.parts):0{_TAG_DIGITS}}")
                self.parts.append((part, f"{place}.content[{index}]"))
            elif not is_reasoning(part):
                follows_text = pieces and index - 1 not in images
                pieces += [self._boundary if follows_text else "", text_of([part], place)]
        return {**message, "content": [*filter(is_reasoning, content), "".join(pieces)]}

    def give_to_template(self, messages: Sequence[CheckedMessage], roles: Collection[str]) -> None:
        """Turns the tags back into parts, in the messages of those roles for which the template writes placeholders."""
        for message in messages:
            content = message["content"]
            if message["role"] not in roles or not isinstance(content, str) or self._secret not in content:
                continue
            first, *rest = content.split(self._secret)
            parts = [{"type": "text", "text": first}]
            for piece in rest:
                if (number := piece[:_TAG_DIGITS]).isdigit():
                    self._given_to_template.append(int(number))
                    parts.append({"type": "image"})
                parts.append({"type": "text", "text": piece[_TAG_DIGITS:]})
            message["content"] = [part for part in parts if part.get("text") != ""]

    def placed(self, prompt: RenderedChat, markers: Markers) -> tuple[RenderedChat, list[int]]:
        """Writes a placeholder for each tag that is left. Also returns each placeholder's index among `parts`."""
        written = [found.start() for found in re.finditer(re.escape(markers.placeholder), prompt.template_text)]
        if len(written) != len(self._given_to_template):
            counts = f"{len(self._given_to_template)} images, and the chat template wrote {len(written)} placeholders"
            raise InvalidRequestError("messages", f"messages have {counts}")
        numbers = dict(zip(written, self._given_to_template, strict=True))  # by where each stands in the text
        texts = []
        template_texts = []
        end = 0
        for tag in re.finditer(f"{self._boundary}|{self._secret}([0-9]{{{_TAG_DIGITS}}})", prompt.text):
            replacement = "\n"
            if tag[1]:
                numbers[tag.start()] = int(tag[1])
                replacement = markers.before + markers.placeholder + markers.after
            texts += [prompt.text[end : tag.start()], replacement]
            template_texts += [prompt.template_text[end : tag.start()], replacement]
            end = tag.end()
        if dropped := set(range(len(self.parts))) - set(numbers.values()):
            field = self.parts[min(dropped)][1]
            raise InvalidRequestError(field, f"{field} is an image in a place that the chat template leaves out")
        texts.append(prompt.text[end:])
        template_texts.append(prompt.template_text[end:])
        placed = replace(prompt, text="".join(texts), template_text="".join(template_texts))
        return placed, [numbers[start] for start in sorted(numbers)]
