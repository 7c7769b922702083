"""One key's calls to a server, with the same greedy stream over each of the three transports."""

import json
import time
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from typing import NamedTuple

import aiohttp
import grpc
from prometheus_client.parser import text_string_to_metric_families

from jax_engine.serve.generated import vllm_engine_pb2 as a
from jax_engine.serve.generated import vllm_inference_pb2 as b
from jax_engine.serve.generated.vllm_engine_pb2_grpc import VllmEngineStub
from jax_engine.serve.generated.vllm_inference_pb2_grpc import ControlStub, InferenceStub

TRANSPORTS = ("HTTP", "gRPC A", "gRPC B")
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
B_REASONS = {b.FinishInfo.LENGTH: "length", b.FinishInfo.STOP: "stop", b.FinishInfo.ABORTED: "abort"}


class Event(NamedTuple):
    tokens: list[int]
    finish_reason: str | None


class RefusedError(Exception):
    """The server called the request a bad one."""


class Caller:
    def __init__(self, session, channel, key):
        self.session, self.channel = session, channel
        self.metadata = [("authorization", f"Bearer {key}")]
        self.engine, self.inference, self.control = (
            VllmEngineStub(channel),
            InferenceStub(channel),
            ControlStub(channel),
        )

    def stream(self, transport, prompt, length, label="", deadline=None):
        """Use it with `async with`, whose end disconnects. A deadline that passes raises TimeoutError."""
        events = {"HTTP": self._http, "gRPC A": self._a, "gRPC B": self._b}[transport]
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
        elif transport == "gRPC A":
            await self.engine.Abort(a.AbortRequest(request_ids=[label]), metadata=self.metadata)
        else:
            await self.control.Abort(b.AbortRequest(request_ids=[label]), metadata=self.metadata)

    async def metrics(self):
        """Each one's sum over its labels."""
        async with self.session.get("/metrics", raise_for_status=True) as response:
            families, sums = text_string_to_metric_families(await response.text()), Counter()
        for sample in (sample for family in families for sample in family.samples):
            sums[sample.name.removeprefix("vllm:")] += sample.value
        return sums

    async def _http(self, prompt, length, label, deadline):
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

    async def _a(self, prompt, length, label, deadline):
        params = {"temperature": 0, "max_tokens": length, "ignore_eos": True}
        request = a.GenerateRequest(
            request_id=label, tokenized={"input_ids": prompt}, sampling_params=params, stream=True
        )
        async with _ending(self.engine.Generate(request, metadata=self.metadata, timeout=deadline)) as call:
            async for response in call:
                yield Event(response.chunk.token_ids, response.complete.finish_reason or None)

    async def _b(self, prompt, length, label, deadline):
        options = {"stopping": {"max_new_tokens": length, "ignore_eos": True}, "response": {"output_token_ids": True}}
        request = b.GenerateRequest(request_id=label, token_ids={"ids": prompt}, **options)
        async with _ending(self.inference.GenerateStream(request, metadata=self.metadata, timeout=deadline)) as call:
            async for response in call:
                yield Event(response.outputs.token_ids, B_REASONS.get(response.outputs.finish_info.finish_reason))


@asynccontextmanager
async def _ending(call):
    try:
        yield call
    except grpc.aio.AioRpcError as error:
        kinds = {grpc.StatusCode.INVALID_ARGUMENT: RefusedError, grpc.StatusCode.DEADLINE_EXCEEDED: TimeoutError}
        raise kinds.get(error.code(), RuntimeError)(error.details()) from error
    finally:
        call.cancel()


@asynccontextmanager
async def caller(server, key):
    connector, headers = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), {"Authorization": f"Bearer {key}"}
    async with (
        aiohttp.ClientSession(server.url, connector=connector, headers=headers) as session,
        grpc.aio.insecure_channel(server.grpc_address, CHANNEL_OPTIONS) as channel,
    ):
        yield Caller(session, channel, key)


def random_prompt(generator, length):
    """Every vocabulary has these ids."""
    return generator.choices(range(20, 256), k=length)
