"""Servers for tests: one in this process, whose steps a test can hold back, and the real command."""

import asyncio
import copy
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jax_engine import SamplingParams
from jax_engine.core.engine import Engine
from jax_engine.core.loop import EngineLoop
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.generated import vllm_engine_pb2 as pb
from jax_engine.serve.generated.vllm_engine_pb2_grpc import VllmEngineStub
from jax_engine.serve.server import Server

ROOT = Path(__file__).parents[2]
PATIENCE = 60  # Seconds after which a hang fails its test.
PROMPT = list(range(10, 50))
SEEDED = {"seed": 5, "max_tokens": 12, "ignore_eos": True}
HEALTH_NAMES = ("", "vllm.grpc.engine.VllmEngine", "vllm.Inference", "vllm.Control", "readiness", "liveness")
MAIN = "import sys; from jax_engine.cli.main import main; sys.exit(main())"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def request(prompt=PROMPT, id="", stream=True, **params):
    prompt_fields = {"text": prompt} if isinstance(prompt, str) else {"tokenized": {"input_ids": prompt}}
    return pb.GenerateRequest(request_id=id, stream=stream, sampling_params=SEEDED | params, **prompt_fields)


def solo(llm, prompt=PROMPT, **params):
    """The Python API's answer to `request(prompt, **params)`."""
    llm_prompt = prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt}
    return llm.generate(llm_prompt, SamplingParams(**SEEDED | params), use_tqdm=False)[0]


def completes(stream):
    return sorted((response.complete for response in stream if response.HasField("complete")), key=lambda c: c.index)


def answer(stream):
    (complete,) = completes(stream)
    return list(complete.output_ids)


def refusal(stream):
    with pytest.raises(grpc.RpcError) as caught:
        list(stream)
    return caught.value.code(), caught.value.details()


class Client:
    """A client of vllm.grpc.engine.VllmEngine."""

    def __init__(self, address, options=()):
        self.address = address
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])
        self.stub = VllmEngineStub(self.channel)

    def generate(self, *arguments, **params):
        return self.stub.Generate(request(*arguments, **params), timeout=PATIENCE)

    def abort(self, *ids):
        self.stub.Abort(pb.AbortRequest(request_ids=ids), timeout=PATIENCE)

    def health(self):
        """The names that the standard health service reports as serving, and HealthCheck's two fields."""
        check = health_pb2_grpc.HealthStub(self.channel).Check
        replies = {name: check(health_pb2.HealthCheckRequest(service=name), timeout=PATIENCE) for name in HEALTH_NAMES}
        report = self.stub.HealthCheck(pb.HealthCheckRequest(), timeout=PATIENCE)
        return (
            {name for name, reply in replies.items() if reply.status == reply.SERVING},
            report.healthy,
            report.message,
        )


class Rig(Client):
    """A server with an engine of its own, on a runner that is already compiled."""

    def __init__(self, event_loop, loaded, load_at_once=True, overlap=False, drafter=None, **settings):
        self.instance = copy.copy(loaded)
        self.loop = EngineLoop(
            loaded.limits,
            self._step,
            overlap,
            drafter,
            write_adapter=self.instance._write_adapter,
            encode=self.instance.runner.encode,
        )
        self.loop.scheduler.costs.most_tokens = lambda *_: float("inf")  # So no step's size depends on the clock.
        self.instance.engine = Engine(self.loop)
        self.steps = 0
        self.allowed_steps = float("inf")
        self.held = False
        self.after_launch = lambda step: step
        self.after_step = lambda plan, result: result
        self.may_load = threading.Event()
        self._event_loop = event_loop

        async def make():
            return Server(ServerConfig(port=0, grpc_port=0, **settings), "tiny")

        self.server = asyncio.run_coroutine_threadsafe(make(), event_loop).result(PATIENCE)
        self.ended = asyncio.run_coroutine_threadsafe(self.server.run(self._load), event_loop)
        super().__init__(self.server.grpc.address)
        self.url = self.server.http.url
        grpc.channel_ready_future(self.channel).result(PATIENCE)
        if load_at_once:
            self.finish_loading()

    def _load(self):
        self.may_load.wait(PATIENCE)
        return self.instance

    def _step(self, plan):
        while self.steps >= self.allowed_steps:
            self.held = True
            time.sleep(0.002)
        self.held = False
        self.steps += 1
        step = self.after_launch(self.instance.runner.launch(plan))
        return SimpleNamespace(sample=step.sample, read=lambda: self.after_step(plan, step.read()))

    def finish_loading(self):
        self.may_load.set()
        wait_until(lambda: self.server.service.state == "ready")

    def hold_after(self, steps):
        self.allowed_steps = self.steps + steps

    def release(self):
        self.allowed_steps = float("inf")

    def wait_for_calls(self, count):
        """Waits until exactly this many requests have been submitted to the engine and not yet closed."""
        wait_until(lambda: len(self.server.service._receivers) == count)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._event_loop).result(PATIENCE)

    def wait_until_empty(self):
        """Waits until no request is left anywhere, and every page is back."""
        service = self.server.service
        wait_until(lambda: not (self.loop.groups or service._calls or service._receivers or service._queued.total))
        wait_until(lambda: not (service.metrics._timelines or service._memory.total))
        wait_until(lambda: self.loop.cache.usage == 0)

    def stop(self):
        self._event_loop.call_soon_threadsafe(self.server.stopping.set)

    def close(self):
        self.release()
        self.may_load.set()
        self.channel.close()
        self.stop()
        self.ended.exception(PATIENCE)
        self.instance.engine.close()


def environment(cache):
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    return inherited | {"XDG_CACHE_HOME": str(cache), "HF_HUB_OFFLINE": "1", "VLLM_API_KEY": "", "PYTHONUTF8": "1"}


@contextmanager
def served(folder, cache, *flags, prelude="pass"):
    """The real command on a free loopback port. Yields its process, a client and the path of its log."""
    command = [sys.executable, "-c", f"{prelude}\n{MAIN}", "serve", folder, "--host", "127.0.0.1", "--grpc-port", "0"]
    command += ["--port", "0"]
    log = cache / f"serve-{time.monotonic_ns()}.log"
    with log.open("w") as file:
        sizes = ["--max-model-len", "512", "--max-num-seqs", "4", "--max-num-batched-tokens", "32"]
        process = subprocess.Popen([*command, *sizes, *flags], stderr=file, env=environment(cache), cwd=ROOT)
    try:
        wait_until(lambda: "Ready: gRPC on 127" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        address, url = re.search(r"Ready: gRPC on (\S+) and HTTP on ([^\s,]+)", log.read_text()).groups()
        client = Client(address)
        client.url = url
        with client.channel:
            yield process, client, log
    finally:
        process.kill()
        process.wait()
