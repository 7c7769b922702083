"""The encoder worker's side: it holds images' features under secret handles, and sends them when asked."""

import asyncio
import hashlib
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jax_engine.core.images import Image
from jax_engine.serve.cost import image_bytes
from jax_engine.serve.errors import UnknownHandleError
from jax_engine.serve.generated import handover_pb2 as pb
from jax_engine.serve.handover.holds import check_same_model
from jax_engine.serve.handover.page_store import PageStore

PIECE_BYTES = 2**20  # of features in one message


def image_key(image: Image) -> str:
    """What `ec_transfer_params` calls an image."""
    return hashlib.sha256(b"".join(crop.digest for crop in image.crops) + image.text.encode()).hexdigest()


def with_features(images: Sequence[Image], features: np.ndarray) -> list[Image]:
    """Gives each crop a copy of its rows in place of its pixels. `features` has all the crops' rows, end to end."""
    ends = np.cumsum([crop.tokens for image in images for crop in image.crops])
    rows = iter(np.split(features, ends[:-1]))
    return [
        image._replace(crops=tuple(replace(crop, pixels=None, features=next(rows).copy()) for crop in image.crops))
        for image in images
    ]


@dataclass
class _Hold:
    image: Image
    model: Mapping[str, str]
    expiry: asyncio.TimerHandle
    was_pulled: bool = False


class ImageHolds:
    """All the images that a worker holds. A tenant that holds too much loses its oldest.

    A pull does not end a hold, since a router gives one handle to a prefill worker and then to a decode worker.
    """

    def __init__(self, store: PageStore, timeout: float, max_tenant_bytes: int) -> None:
        self.bytes: Counter[str] = Counter()  # by tenant
        self._store = store
        self._timeout = timeout
        self._max_tenant_bytes = max_tenant_bytes
        self._holds: dict[str, dict[str, _Hold]] = defaultdict(dict)  # by tenant, then by handle, oldest first

    @property
    def awaits_pull(self) -> bool:
        return any(not hold.was_pulled for holds in self._holds.values() for hold in holds.values())

    def add(self, tenant: str, images: Sequence[Image], model: Mapping[str, str]) -> list[str]:
        """Holds one call's images, which never evict each other, and returns their handles."""
        holds = self._holds[tenant]
        self.bytes[tenant] += sum(map(image_bytes, images))
        while holds and self.bytes[tenant] > self._max_tenant_bytes:
            self._release(tenant, next(iter(holds)))
        handles = [secrets.token_hex(32) for _ in images]
        for handle, image in zip(handles, images, strict=True):
            expiry = asyncio.get_running_loop().call_later(self._timeout, self._release, tenant, handle)
            holds[handle] = _Hold(image, model, expiry)
        return handles

    def flush(self, tenant: str) -> None:
        for handle in list(self._holds[tenant]):
            self._release(tenant, handle)

    def messages(self, tenant: str, handle: str, model: Mapping[str, str]) -> Iterator[pb.PullImageResponse]:
        """Another tenant's handle gets the same error as a forged one, and so does one from before a weight update."""
        hold = self._holds.get(tenant, {}).get(handle)
        if hold is None or hold.model is not self._store.model:
            raise UnknownHandleError("the handle is unknown or expired")
        check_same_model(hold.model, model, "encoder", "language")
        crops = [pb.Crop(digest=crop.digest, rows=crop.rows, columns=crop.columns) for crop in hold.image.crops]
        yield pb.PullImageResponse(text=hold.image.text, crops=crops)
        for crop in hold.image.crops:
            data = np.asarray(crop.features, "<f4").reshape(-1).view(np.uint8)
            for start in range(0, len(data), PIECE_BYTES):
                yield pb.PullImageResponse(features=data[start : start + PIECE_BYTES].tobytes())
        hold.was_pulled = True

    def _release(self, tenant: str, handle: str) -> None:
        hold = self._holds[tenant].pop(handle)
        hold.expiry.cancel()
        self.bytes[tenant] -= image_bytes(hold.image)
