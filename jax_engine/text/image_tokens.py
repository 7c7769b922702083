"""Expands each image's placeholder into its tokens, and keeps truncation from cutting through an image.

A crop may have thousands of image tokens. So a text is tokenised with one for each crop, which is then repeated.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from jax_engine.core.checks import InvalidRequestError
from jax_engine.media.processors.processor import Markers
from jax_engine.media.reader import PendingImage
from jax_engine.text.chat_template import RenderedChat
from jax_engine.text.tokenizer import Tokenizer


class ImageTokens:
    """The tokens of one prompt's images. `field` names the prompt, for errors."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers, images: Sequence[PendingImage], field: str) -> None:
        self._tokenizer = tokenizer
        self._markers = markers
        self._images = images
        self._field = field
        self._token_id = tokenizer.encode_piece(markers.token)[0]
        self._crop_tokens = [count for image in images for count in image.crop_tokens]
        run = re.compile(f"(?:{re.escape(markers.token)})++")
        self._short_texts = [run.sub(lambda _: markers.token, image.layout.text) for image in images]

    @property
    def repeats(self) -> int:
        """How many tokens `repeated` adds to a whole prompt."""
        return sum(self._crop_tokens) - len(self._crop_tokens)

    def _check_counts(self, placeholders: int, image_tokens: int) -> None:
        field = self._field
        token, placeholder, *_ = self._markers
        if placeholders != len(self._images):
            counts = f"it has {placeholders} for {len(self._images)}"
            raise InvalidRequestError(field, f"{field} must have one {placeholder} for each image; {counts}")
        if token != placeholder and image_tokens:
            raise InvalidRequestError(field, f"{field} must have only {placeholder} for an image, and no {token}")

    def in_text(self, prompt: str | RenderedChat) -> str | RenderedChat:
        """Replaces each placeholder by its image's text, with one image token for each crop."""
        marked = prompt if isinstance(prompt, str) else prompt.template_text
        placeholder = self._markers.placeholder
        self._check_counts(marked.count(placeholder), marked.count(self._markers.token))
        starts = [found.start() for found in re.finditer(re.escape(placeholder), marked)]
        ends = [0, *(start + len(placeholder) for start in starts)]

        def filled(text: str) -> str:
            pieces = zip(ends, starts, self._short_texts, strict=False)
            return "".join([*(text[end:start] + image for end, start, image in pieces), text[ends[-1] :]])

        if isinstance(prompt, str):
            return filled(prompt)
        return replace(prompt, text=filled(prompt.text), template_text=filled(marked))

    def in_ids(self, ids: Sequence[int]) -> Sequence[int]:
        """Returns the ids with all their images' tokens. They may have had those already."""
        if (image_tokens := ids.count(self._token_id)) == sum(self._crop_tokens):
            return ids
        placeholder = self._tokenizer.encode_piece(self._markers.placeholder)[0]
        places = [index for index, id in enumerate(ids) if id == placeholder]
        self._check_counts(len(places), image_tokens)
        expanded: list[int] = []
        text = ""  # of the images since the last ids
        for (previous, place), image in zip(pairwise([-1, *places, len(ids)]), [*self._short_texts, ""], strict=True):
            between = list(ids[previous + 1 : place])
            # Line breaks at an image's edge make one token with those beside them, as they would in a text.
            if between and text.endswith("\n"):
                text += self._take_line_breaks(between, 0)
            if between and image.startswith("\n"):
                image = self._take_line_breaks(between, -1) + image
            if between:
                expanded += [*self._tokenizer.encode_piece(text), *between]
                text = ""
            text += image
        return self.repeated([*expanded, *self._tokenizer.encode_piece(text)])

    def _take_line_breaks(self, ids: list[int], index: int) -> str:
        text = self._tokenizer.decode(ids[index])
        if set(text) != {"\n"}:
            return ""
        del ids[index]
        return text

    def repeated(self, ids: Sequence[int]) -> list[int]:
        """Repeats each crop's image token. The ids may be only the end of the prompt."""
        counts = iter(self._crop_tokens[len(self._crop_tokens) - ids.count(self._token_id) :])
        expanded = []
        for id in ids:
            expanded += [id] * next(counts) if id == self._token_id else [id]
        return expanded

    def without_cut_image(self, end: Sequence[int]) -> Sequence[int]:
        """Takes the end of a prompt, and removes what is left of an image that began before it, with its markers."""
        places = [index for index, id in enumerate(end) if id == self._token_id]
        first_whole = len(end)  # where the first whole image begins
        for image, text in zip(reversed(self._images), reversed(self._short_texts), strict=True):
            own = self._tokenizer.encode_piece((self._markers.before + text + self._markers.after).strip("\n"))
            opening = own.index(self._token_id)
            closing = own[len(own) - own[::-1].index(self._token_id) :]
            count = sum(image.crop_tokens)
            if len(places) < count or places[-count] < opening:
                start = places[-1] + 1 if places else 0
                is_closed = start < first_whole and list(end[start : start + len(closing)]) == closing
                return end[start + len(closing) * is_closed :]
            first_whole = places[-count] - opening
            del places[-count:]
        return end
