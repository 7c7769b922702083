"""The language worker's side: it pulls images' features from the encoder workers that hold them.

A request gives only handles. A crop's digest and its features come together from a peer that computed both from the
same pixels, so no request can have pages cached under the digest of another image.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import NamedTuple

import grpc
import numpy as np

from jax_engine.core.images import Crop, Image, ImageLimits
from jax_engine.serve.generated import handover_pb2 as pb
from jax_engine.serve.handover.page_store import PageStore
from jax_engine.serve.handover.params import RemoteHold
from jax_engine.serve.handover.peers import Peers
from jax_engine.serve.handover.pulls import REFUSALS
from jax_engine.serve.metrics import Metrics, PullFailure


class PulledImages(NamedTuple):
    """What became of a call's handles, by their keys."""

    images: dict[str, Image]
    failures: dict[str, PullFailure]


class _BadReplyError(Exception):
    """A peer's messages do not add up to an image of this model."""


async def _receive(
    stream: AsyncIterator[pb.PullImageResponse], limits: ImageLimits, reserve: Callable[[int], None]
) -> Image:
    first = await anext(stream, None)
    if not (first and first.crops and all(0 < crop.rows * crop.columns <= limits.most_tokens for crop in first.crops)):
        raise _BadReplyError
    ends = np.cumsum([crop.rows * crop.columns for crop in first.crops])
    reserve(int(ends[-1]) * limits.width * 4)
    features = np.empty((ends[-1], limits.width), "<f4")
    unfilled = features.reshape(-1).view(np.uint8)
    async for message in stream:
        if len(piece := message.features) > len(unfilled):
            raise _BadReplyError
        unfilled[: len(piece)] = np.frombuffer(piece, np.uint8)
        unfilled = unfilled[len(piece) :]
    if len(unfilled):
        raise _BadReplyError
    crops = (
        Crop(crop.digest, crop.rows, crop.columns, pixels=None, features=rows)
        for crop, rows in zip(first.crops, np.split(features, ends[:-1]), strict=True)
    )
    return Image(tuple(crops), first.text)


class ImagePulls:
    """Runs a worker's pulls of images. A call's run one after another, and share one time limit."""

    def __init__(self, store: PageStore, peers: Peers, metrics: Metrics, timeout: float) -> None:
        self._store = store
        self._peers = peers
        self._metrics = metrics
        self._timeout = timeout

    async def pull(self, tenant: str, holds: Mapping[str, RemoteHold], reserve: Callable[[int], None]) -> PulledImages:
        """`reserve` is told each image's size before it is received, and may raise."""
        pulled = PulledImages({}, {})
        deadline = asyncio.get_running_loop().time() + self._timeout
        unknown_peers = set()  # Looking for one may take seconds, so it is done once.
        for key, hold in holds.items():
            result: Image | PullFailure = "unknown_peer"
            try:
                if hold.engine_id not in unknown_peers:
                    async with asyncio.timeout_at(deadline):
                        result = await self._pull(tenant, hold, reserve)
            except TimeoutError:
                result = "timeout"
            if isinstance(result, Image):
                pulled.images[key] = result
                self._metrics.record_image_pull(tenant, sum(crop.tokens for crop in result.crops))
                continue
            pulled.failures[key] = result
            self._metrics.record_image_fallback(tenant, result)
            if result == "unknown_peer":
                unknown_peers.add(hold.engine_id)
        return pulled

    async def _pull(self, tenant: str, hold: RemoteHold, reserve: Callable[[int], None]) -> Image | PullFailure:
        if (peer := await self._peers.find(hold.engine_id)) is None:
            return "unknown_peer"
        stream = peer.pull_image(pb.PullImageRequest(handle=hold.handle, tenant=tenant, model=self._store.model))
        assert self._store.image_limits, "a model that takes no images refuses them first"
        try:
            return await _receive(aiter(stream), self._store.image_limits, reserve)
        except grpc.aio.AioRpcError as error:
            peer.log_error(error)
            return REFUSALS.get(error.code(), "peer_failed")
        except _BadReplyError:
            return "peer_failed"
        finally:
            stream.cancel()
