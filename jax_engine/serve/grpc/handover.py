"""Serves jax_engine.Handover, by which other workers pull the pages and features that this one holds."""

from jax_engine.serve.errors import UnavailableError
from jax_engine.serve.generated import handover_pb2 as pb
from jax_engine.serve.grpc.interceptor import Caller
from jax_engine.serve.handover.transfer import Handover
from jax_engine.serve.service import Service


class HandoverServicer:
    """Its callers are other workers, which name the tenant in each request."""

    def __init__(self, service: Service) -> None:
        self._service = service

    @property
    def _handover(self) -> Handover:
        if self._service.handover is None:
            raise UnavailableError(f"the server is {self._service.state}")
        return self._service.handover

    async def Identify(self, request: pb.IdentifyRequest, caller: Caller) -> pb.IdentifyResponse:
        return pb.IdentifyResponse(engine_id=self._handover.holds.engine_id)

    async def Pull(self, request: pb.PullRequest, caller: Caller) -> None:
        chunks = self._handover.holds.chunks(
            request.tenant,
            request.handle,
            request.prompt_hash,
            request.model,
            request.group or "full",
            request.first_page,
        )
        async for chunk in chunks:
            await caller.send(pb.PullResponse(pages=chunk))

    async def Release(self, request: pb.ReleaseRequest, caller: Caller) -> pb.ReleaseResponse:
        self._handover.holds.release(request.tenant, request.handle)
        return pb.ReleaseResponse()

    async def PullImage(self, request: pb.PullImageRequest, caller: Caller) -> None:
        for message in self._handover.image_holds.messages(request.tenant, request.handle, request.model):
            await caller.send(message)
