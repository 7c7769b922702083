"""The prefill and encoder workers that the operator listed. No request can make a worker dial any other."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from jax_engine.serve.config import ServerConfig
from jax_engine.serve.generated import handover_pb2 as pb
from jax_engine.serve.generated.handover_pb2_grpc import HandoverStub
from jax_engine.serve.handover.params import RemoteHold

logger = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 5
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.max_reconnect_backoff_ms", 1000),  # A peer that restarts is in use again within a second.
    ("grpc.min_reconnect_backoff_ms", 1000 * _SECONDS_TO_ANSWER),  # gRPC's name for the time allowed to connect
    # Pings tell a peer that has gone silent from one that is in a long step.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 1000 * _SECONDS_TO_ANSWER),
    ("grpc.http2.ping_timeout_ms", 1000 * _SECONDS_TO_ANSWER),
    ("grpc.http2.max_pings_without_data", 0),
]
_FRAMING_BYTES = 1024


class Peer:
    """A gRPC client of one prefill or encoder worker."""

    def __init__(self, address: str, config: ServerConfig, chunk_bytes: int) -> None:
        target = f"dns:///{address}"
        options = [*_OPTIONS, ("grpc.max_receive_message_length", chunk_bytes)]
        if config.kv_transfer_ca_certs:
            trusted = grpc.ssl_channel_credentials(Path(config.kv_transfer_ca_certs).read_bytes())
            self.channel = grpc.aio.secure_channel(target, trusted, options)
        else:
            self.channel = grpc.aio.insecure_channel(target, options)
        self.address = address
        self.engine_id = ""
        self._stub = HandoverStub(self.channel)
        self._metadata = [("authorization", f"Bearer {config.kv_transfer_secret}")]
        self._identifying: asyncio.Task[None] | None = None
        self._logged_codes: set[object] = set()

    def identify(self) -> asyncio.Task[None]:
        """Asks for the peer's engine id. Concurrent callers share one RPC, so unknown ids cannot flood the peer."""
        if self._identifying is None or self._identifying.done():
            self._identifying = asyncio.create_task(self._identify())
        return self._identifying

    def pull(self, request: pb.PullRequest) -> Any:
        return self._stub.Pull(request, metadata=self._metadata)

    def pull_image(self, request: pb.PullImageRequest) -> Any:
        return self._stub.PullImage(request, metadata=self._metadata)

    async def release(self, request: pb.ReleaseRequest) -> None:
        with suppress(grpc.aio.AioRpcError):  # If this fails, the hold expires by itself.
            await self._stub.Release(request, metadata=self._metadata, timeout=_SECONDS_TO_ANSWER)

    def log_error(self, error: grpc.aio.AioRpcError) -> None:
        """Logs only the first error of each kind since the peer started, as a caller can cause some at will."""
        if error.code() not in self._logged_codes:
            self._logged_codes.add(error.code())
            logger.warning("Nothing came from the peer %s: %s, %r", self.address, error.code().name, error.details())

    async def _identify(self) -> None:
        try:
            reply = await self._stub.Identify(pb.IdentifyRequest(), metadata=self._metadata, timeout=_SECONDS_TO_ANSWER)
        except grpc.aio.AioRpcError as error:
            self.log_error(error)
            return
        if reply.engine_id != self.engine_id:
            self.engine_id = reply.engine_id
            self._logged_codes = set()


class Peers:
    """Finds the peer that has an engine id. A peer gets a new id whenever it restarts."""

    def __init__(self, config: ServerConfig, chunk_bytes: int) -> None:
        self._peers = [
            Peer(address, config, chunk_bytes + _FRAMING_BYTES) for address in config.kv_transfer_peers or ()
        ]
        self._releases: set[asyncio.Task[None]] = set()

    async def find(self, engine_id: str) -> Peer | None:
        """For an unknown id it asks all the peers for theirs, and returns as soon as one matches."""
        pending = set() if self._known(engine_id) else {peer.identify() for peer in self._peers}
        while pending and not self._known(engine_id):
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        return self._known(engine_id)

    def release(self, tenant: str, source: RemoteHold) -> None:
        """Tells the prefill worker to let a hold go, without waiting for its reply."""

        async def send() -> None:
            if peer := await self.find(source.engine_id):
                await peer.release(pb.ReleaseRequest(handle=source.handle, tenant=tenant))

        self._releases.add(task := asyncio.create_task(send()))
        task.add_done_callback(self._releases.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._releases)
        await asyncio.gather(*(peer.channel.close() for peer in self._peers))

    def _known(self, engine_id: str) -> Peer | None:
        return next((peer for peer in self._peers if peer.engine_id == engine_id), None)
