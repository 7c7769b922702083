"""Turns a request's images into crops, in two stages, so that a request is refused before any image is decoded.

    pending = instance.images.open([ImageSource(url_or_bytes, "image")])   # reads headers, and checks the limits
    tokens = instance.prompt_encoder.encode(prompt, "prompt", True, keep, pending)   # expands the placeholders
    images = instance.images.load(pending, tokens, tenant, cache_salt)   # decodes, resizes and hashes
    request = instance.validator.request(tokens, params, images=images, ...)

For a chat, `ChatEncoder` does the first line. Its rendered prompt carries the pending images in `images`, and `encode`
finds them there. Whoever only counts tokens never calls `load`.

- A source is a URL, a file's bytes, a PIL image, an array, a `PendingImage`, or a finished `Image`, as from an encoder
  worker. Any of them may stand in a message as {"type": "image", "image": source}.
- `PendingImage.held_bytes` is the memory that an image's crops will take.
- `ImageReader.layout` gives the grids and the text of an image from its size, which is in `PendingImage.size`.
"""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

from jax_engine.core.cache.recent import RecentValues
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.images import Image
from jax_engine.core.pacing import pause
from jax_engine.core.request.validator import CacheScope
from jax_engine.media.fetching import MediaReader, too_large
from jax_engine.media.limits import MAX_IMAGE_BYTES, MAX_REQUEST_BYTES, MAX_REQUEST_PIXELS
from jax_engine.media.processors.processor import Grid, Layout, Processor, Size

if TYPE_CHECKING:
    from jax_engine.media.decoding import OpenedImage

_CACHE_BYTES = 256 * 2**20  # of recent images' crops. Each turn of a chat sends its images again, and resizing is slow.
_HUGE_PIXELS = 2**26  # Decoding a larger image takes up to gigabytes, so only one thread does so at a time.


class ImageSource(NamedTuple):
    """An image as the caller gave it."""

    value: object
    field: str  # what an error calls it


class PendingImage(NamedTuple):
    """An image whose tokens are known from its header."""

    field: str
    layout: Layout
    source: "OpenedImage | Image"

    @property
    def size(self) -> Size | None:
        """The caller's image's, once upright. A finished `Image` has none."""
        return None if isinstance(self.source, Image) else self.source.size

    @property
    def crop_tokens(self) -> list[int]:
        return [rows * columns for rows, columns in self.layout.grids]

    @property
    def held_bytes(self) -> int:
        if isinstance(self.source, Image):
            return self.source.nbytes
        width, height = self.layout.crop_size
        return 3 * width * height * len(self.layout.grids)


class ImageReader:
    """Reads images for one model. Its methods may be slow, so they must not run on an event loop."""

    def __init__(
        self,
        processor: Processor | None = None,
        text_only_reason: str = "it is a text-only model",
        token_id: int = 0,
        most_images: int = 0,
        urls: MediaReader | None = None,
        cache_scope: CacheScope = "off",
    ) -> None:
        """Without a processor, it refuses every image with `text_only_reason`."""
        self.processor = processor
        self.token_id = token_id
        self.urls = urls or MediaReader()
        self._text_only_reason = text_only_reason
        self._most_images = most_images
        self._cache_scope = cache_scope
        self._cache = RecentValues[Image](_CACHE_BYTES)
        self._huge_decode = threading.Lock()

    def require_processor(self, field: str) -> Processor:
        if self.processor is None:
            message = f"{field} is an image, and this model takes none, since {self._text_only_reason}"
            raise InvalidRequestError(field, message)
        return self.processor

    def check_count(self, sources: Sequence[ImageSource]) -> None:
        """Refuses more images than the model takes in a prompt, which may be none."""
        if sources:
            self.require_processor(sources[0].field)
        if len(sources) > (most := self._most_images):
            field = sources[most].field
            message = f"{field} is one image too many: a prompt may have {most}, as limit_mm_per_prompt says"
            raise InvalidRequestError(field, message)

    def layout(self, size: Size, field: str) -> Layout:
        processor = self.require_processor(field)
        try:
            return processor.layout(size)
        except ValueError as error:
            raise InvalidRequestError(field, f"{field} {error}") from None

    def open(self, sources: Sequence[ImageSource]) -> list[PendingImage]:
        """Opens all of one prompt's images, and checks the limits on each and on their sum."""
        self.check_count(sources)
        urls = self.urls.for_request()
        opened = []
        total_bytes = total_pixels = 0
        for value, field in sources:
            pause()
            if isinstance(value, str):
                value = urls.read(value, field, MAX_IMAGE_BYTES)
            elif isinstance(value, bytearray | memoryview):
                value = bytes(value)
            if isinstance(value, bytes):
                if len(value) > MAX_IMAGE_BYTES:
                    raise too_large(field, MAX_IMAGE_BYTES)
                total_bytes += len(value)
            opened.append(image := self._open(value, field))
            if image.size:
                total_pixels += max(image.size.width * image.size.height, image.held_bytes // 3)
            if total_bytes > MAX_REQUEST_BYTES or total_pixels > MAX_REQUEST_PIXELS:
                limits = f"{MAX_REQUEST_BYTES} bytes and {MAX_REQUEST_PIXELS} pixels in all"
                raise InvalidRequestError(field, f"{field} takes the prompt's images past their limits of {limits}")
        return opened

    def load(
        self, images: Sequence[PendingImage], tokens: Sequence[int] | None = None, tenant: str = "", salt: object = None
    ) -> list[Image]:
        """Decodes the images. Given the prompt's `tokens`, it leaves out the first ones if truncation removed them."""
        if images and tokens is not None:
            excess = sum(sum(image.crop_tokens) for image in images) - tokens.count(self.token_id)
            while excess > 0:
                excess -= sum(images[0].crop_tokens)
                images = images[1:]
        return [self._load(image, tenant, salt if isinstance(salt, str) else None) for image in images]

    def flush_cache(self, tenant: str) -> None:
        self._cache.flush(tenant)

    def _open(self, value: object, field: str) -> PendingImage:
        if isinstance(value, PendingImage):  # The server opens a call's images before it renders their chat.
            return value
        if isinstance(value, Image):
            grids = tuple(Grid(crop.rows, crop.columns) for crop in value.crops)
            return PendingImage(field, Layout((), grids, value.text), value)
        from jax_engine.media.decoding import open_image  # It imports Pillow.

        opened = open_image(value, field)
        return PendingImage(field, self.layout(opened.size, field), opened)

    def _load(self, image: PendingImage, tenant: str, salt: str | None) -> Image:
        if isinstance(source := image.source, Image):
            return source
        from jax_engine.media.cropping import cropped

        pause()
        resample = self.require_processor(image.field).resample
        is_huge = source.size.width * source.size.height > _HUGE_PIXELS
        with self._huge_decode if is_huge else nullcontext():
            if self._cache_scope == "off" or (self._cache_scope == "salt" and not salt):
                return cropped(source.decode(), image.layout, resample)
            decoded = None if source.file else source.decode()
            digest = hashlib.sha256(f"{source.size} {decoded is None}".encode())
            digest.update(decoded.tobytes() if decoded else source.file or b"")
            key = tenant, salt, digest.digest()  # A hit is faster than a miss, so it is scoped as the prefix cache is.
            if (result := self._cache.get(key)) is None:
                result = cropped(decoded or source.decode(), image.layout, resample)
                self._cache.put(key, result, tenant)
            return result
