"""Gathers a call's images: those in its body, those on the allowed hosts, and those that encoder workers hold.

Waiting for a host or a peer happens on the event loop, so it takes none of the threads that callers share.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.images import Crop, Image
from jax_engine.media.fetching import is_remote
from jax_engine.media.limits import MAX_IMAGE_BYTES, MAX_REQUEST_BYTES
from jax_engine.media.reader import ImageReader, ImageSource, PendingImage
from jax_engine.serve.errors import TextOnlyModelError
from jax_engine.serve.handover.params import read_image_holds
from jax_engine.serve.metrics import PullFailure
from jax_engine.text.image_parts import image_source

_PULL_FAILURES: dict[PullFailure, str] = {
    "unknown_peer": "is of no worker that this one can reach",
    "unknown_handle": "is unknown or has expired",
    "mismatch": "is of a worker with another model or other settings",
    "peer_failed": "is of a worker that failed to send it",
    "timeout": "is of a worker that did not send it in time",
}


class ImagePart(NamedTuple):
    """An image in the shape of a chat's part, whatever the protocol."""

    part: dict[str, Any]
    field: str  # what an error calls it

    @property
    def uuid_alone(self) -> str | None:
        """The image's key in `ec_transfer_params`, if the part has that in place of the image."""
        url = self.part.get("image_url")
        is_absent = self.part.get("type") == "image_url" and not (url.get("url") if isinstance(url, dict) else url)
        return uuid if is_absent and isinstance(uuid := self.part.get("uuid"), str) else None


class ImageFields(NamedTuple):
    """What a call says about images."""

    parts: Sequence[ImagePart] = ()
    ec_transfer_params: object = None
    returns_handles: bool = False  # whether the reply has a place for `ec_transfer_params`


class CallImages:
    """One call's images. If it `must_wait`, `fetch` and `take_pulled` come before `open`."""

    def __init__(self, reader: ImageReader, fields: ImageFields, transfers: bool) -> None:
        """`transfers` says that the caller acts on `ec_transfer_params`. Without it, they must hold no handle."""
        self._reader = reader
        self._parts = fields.parts
        self.returns_handles = fields.returns_handles
        self.holds = read_image_holds(fields.ec_transfer_params, len(fields.parts), transfers)
        try:
            reader.check_count([ImageSource(None, field) for _, field in fields.parts])
        except InvalidRequestError as error:
            raise (error if reader.processor else TextOnlyModelError(error.field, error.message)) from None
        self._sources = list(map(self._source, fields.parts))
        self._fetched_bytes = 0
        self.pending: Sequence[PendingImage] = ()
        self.pulled_crops: dict[bytes, Crop] = {}  # by digest

    @property
    def file_bytes(self) -> int:
        """The size of the files that `open` has kept, other than those that `fetch` has already counted."""
        sources = (image.source for image in self.pending)
        return sum(len(source.file or b"") for source in sources if not isinstance(source, Image)) - self._fetched_bytes

    @property
    def must_wait(self) -> bool:
        return bool(self.holds) or any(isinstance(value, str) and is_remote(value) for value, _ in self._sources)

    async def fetch(self, turns: asyncio.Semaphore, hold: Callable[[int], None]) -> None:
        """Reads the URLs of other hosts, one at a time. `hold` is told the size of each file, and may raise."""
        urls = self._reader.urls.for_request()
        for index, (value, field) in enumerate(self._sources):
            if isinstance(value, str) and is_remote(value):
                async with turns:
                    file = await urls.fetch(value, field, min(MAX_IMAGE_BYTES, MAX_REQUEST_BYTES - self._fetched_bytes))
                self._fetched_bytes += len(file)
                hold(len(file))
                self._sources[index] = ImageSource(file, field)

    def take_pulled(self, images: dict[str, Image], failures: dict[str, PullFailure]) -> None:
        """An image that the call has is always decoded, and its crops then find their features by their digests."""
        self.pulled_crops = {crop.digest: crop for image in images.values() for crop in image.crops}
        for index, part in enumerate(self._parts):
            if (key := part.uuid_alone) is None:
                continue
            if key in failures:
                reason = _PULL_FAILURES[failures[key]]
                message = f"ec_transfer_params has a handle for {part.field} that {reason}; send the image itself"
                raise InvalidRequestError("ec_transfer_params", message)
            self._sources[index] = ImageSource(images[key], part.field)

    def open(self) -> None:
        """Reads the images' headers, off the event loop. Each part then holds its pending image in place of a URL."""
        self.pending = self._reader.open(self._sources)
        self._sources = []
        for (part, _), image in zip(self._parts, self.pending, strict=True):
            part.clear()
            part.update(type="image", image=image)

    def _source(self, part: ImagePart) -> ImageSource:
        if (key := part.uuid_alone) is None:
            return image_source(*part)
        if key not in self.holds:
            message = f"ec_transfer_params has no handle under the uuid of {part.field}, which has no image"
            raise InvalidRequestError("ec_transfer_params", message)
        return ImageSource(None, part.field)
