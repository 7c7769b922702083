"""A client with one API key, which streams the same greedy request over HTTP or either gRPC protocol."""

import json
import time
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from typing import NamedTuple

import aiohttp
import grpc
from prometheus_client.parser import text_string_to_metric_families

from jax_engine.serve.generated import vllm_engine_pb2 as engine_pb
from jax_engine.serve.generated import vllm_inference_pb2 as inference_pb
from jax_engine.serve.generated.vllm_engine_pb2_grpc import VllmEngineStub
from jax_engine.serve.generated.vllm_inference_pb2_grpc import ControlStub, InferenceStub

TRANSPORTS = ("HTTP", "VllmEngine", "Inference")
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
INFERENCE_REASONS = {
    inference_pb.FinishInfo.LENGTH: "length",
    inference_pb.FinishInfo.STOP: "stop",
    inference_pb.FinishInfo.ABORTED: "abort",
}


class Event(NamedTuple):
    """One message of a stream, in any transport."""

    tokens: list[int]
    finish_reason: str | None


class RefusedError(Exception):
    """The server refused the request as invalid."""


class Caller:
    """One tenant's connections to a server."""

    def __init__(self, session, channel, key):
        self.session = session
        self.channel = channel
        self.metadata = [("authorization", f"Bearer {key}")]
        self.engine = VllmEngineStub(channel)
        self.inference = InferenceStub(channel)
        self.control = ControlStub(channel)

    def stream(self, transport, prompt, length, label="", deadline=None):
        """Use it with `async with`. Leaving the block disconnects, and passing the deadline raises TimeoutError."""
        events = {"HTTP": self._http_events, "VllmEngine": self._engine_events, "Inference": self._inference_events}[
            transport
        ]
        return aclosing(events(prompt, length, label, deadline))

    async def tokens(self, transport, prompt, length):
        async with self.stream(transport, prompt, length) as events:
            return [token async for event in events for token in event.tokens]

    async def seconds_to_first_token(self, prompt):
        start = time.perf_counter()
        await self.tokens("HTTP", prompt, 1)
        return time.perf_counter() - start

    async def abort(self, transport, label):
        if transport == "HTTP":
            async with self.session.post("/inference/v1/abort_requests", json={"request_ids": [label]}) as response:
                response.raise_for_status()
        elif transport == "VllmEngine":
            await self.engine.Abort(engine_pb.AbortRequest(request_ids=[label]), metadata=self.metadata)
        else:
            await self.control.Abort(inference_pb.AbortRequest(request_ids=[label]), metadata=self.metadata)

    async def metrics(self):
        """Returns each metric, summed over its labels."""
        async with self.session.get("/metrics", raise_for_status=True) as response:
            families = text_string_to_metric_families(await response.text())
            sums = Counter()
        for sample in (sample for family in families for sample in family.samples):
            sums[sample.name.removeprefix("vllm:")] += sample.value
        return sums

    async def _http_events(self, prompt, length, label, deadline):
        body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True, "stream": True}
        body |= {"return_token_ids": True, "request_id": label or None}
        async with self.session.post("/v1/completions", json=body, timeout=aiohttp.ClientTimeout(deadline)) as response:
            if response.status == 400:
                raise RefusedError(await response.text())
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:].decode())
                    assert "error" not in chunk, chunk
                    yield Event(chunk["choices"][0]["token_ids"], chunk["choices"][0]["finish_reason"])

    async def _engine_events(self, prompt, length, label, deadline):
        params = {"temperature": 0, "max_tokens": length, "ignore_eos": True}
        request = engine_pb.GenerateRequest(
            request_id=label, tokenized={"input_ids": prompt}, sampling_params=params, stream=True
        )
        async with _cancelling(self.engine.Generate(request, metadata=self.metadata, timeout=deadline)) as call:
            async for response in call:
                yield Event(response.chunk.token_ids, response.complete.finish_reason or None)

    async def _inference_events(self, prompt, length, label, deadline):
        options = {"stopping": {"max_new_tokens": length, "ignore_eos": True}, "response": {"output_token_ids": True}}
        request = inference_pb.GenerateRequest(request_id=label, token_ids={"ids": prompt}, **options)
        call = self.inference.GenerateStream(request, metadata=self.metadata, timeout=deadline)
        async with _cancelling(call):
            async for response in call:
                outputs = response.outputs
                yield Event(outputs.token_ids, INFERENCE_REASONS.get(outputs.finish_info.finish_reason))


@asynccontextmanager
async def _cancelling(call):
    """Cancels the RPC on leaving the block, and raises the same exceptions as the HTTP transport does."""
    try:
        yield call
    except grpc.aio.AioRpcError as error:
        kinds = {grpc.StatusCode.INVALID_ARGUMENT: RefusedError, grpc.StatusCode.DEADLINE_EXCEEDED: TimeoutError}
        raise kinds.get(error.code(), RuntimeError)(error.details()) from error
    finally:
        call.cancel()


@asynccontextmanager
async def caller(server, key):
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    headers = {"Authorization": f"Bearer {key}"}
    async with (
        aiohttp.ClientSession(server.url, connector=connector, headers=headers) as session,
        grpc.aio.insecure_channel(server.grpc_address, CHANNEL_OPTIONS) as channel,
    ):
        yield Caller(session, channel, key)


def random_prompt(generator, length):
    """The ids are small enough to be in every vocabulary."""
    return generator.choices(range(20, 256), k=length)
