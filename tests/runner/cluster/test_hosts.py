"""Joining, agreeing and failing. No process here gets as far as JAX's devices."""

import json
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jax_engine import LLM
from jax_engine.cli.main import run
from jax_engine.core.config import EngineConfig
from jax_engine.core.plan import PLAIN_ROW
from jax_engine.model.folder import ModelFolder
from jax_engine.runner.cluster import devices, joining, link
from jax_engine.runner.cluster.hosts import Hosts
from tests import tiny
from tests.serve.rig import PATIENCE

# The first host's step never returns, as a collective may not, and its program never exits.
STUCK = """
import sys, threading
from types import SimpleNamespace
from jax_engine.core.engine import Engine
from jax_engine.runner.cluster import hosts, joining, link
link.SILENT_SECONDS = joining.SILENT_SECONDS = 1
hosts.GRACE_SECONDS = 2
joined = joining._join("127.0.0.1", int(sys.argv[1]), 0, 2, 60)
engine = Engine(SimpleNamespace(has_work=False, jobs={}, take_updates=list))
engine.on_failure = lambda: print(f"engine: {engine.failure}")
joined.failed.add_done_callback(lambda failed: engine.fail(failed.result()))
print(f"step: {engine.call(lambda: joined.order(['read'], threading.Event().wait)).exception()}")
threading.Event().wait()
"""


def test_a_silent_host_frees_a_stuck_step_fails_the_engine_and_ends_a_process_that_would_not_exit(cluster):
    first = cluster.start(STUCK, cluster.port)
    with joining._connect(("127.0.0.1", cluster.port), PATIENCE) as silent, silent.makefile("rb") as heard:
        silent.sendall(link.encode(["hello", 1, 2]))
        assert first.status() == 1
        assert link.encode([]) in heard.read(), "there was no heartbeat to keep an idle cluster up"
    for told in ("engine", "step"):
        assert f"{told}: host 1 was lost (timed out)" in first.output


CRASH = """
import atexit, sys
from jax_engine.runner.cluster import joining
joined = joining._join("127.0.0.1", int(sys.argv[1]), int(sys.argv[2]), 2, 60)
joined.gather(None)
if joined.rank:
    joined.receive()
atexit.register(joined.stop)
raise ValueError("a mistake in the script")
"""


def test_a_script_that_ends_on_an_error_fails_the_other_hosts(cluster):
    _, second = (cluster.start(CRASH, cluster.port, rank) for rank in range(2))
    assert cluster.statuses() == [1, 1]
    assert "host 0 failed: a mistake in the script" in second.log


def test_a_command_whose_hosts_have_other_settings_names_the_setting_on_each(cluster, tiny_folder):
    hosts = [cluster.command("generate", tiny_folder, "hi", "--block-size", size, prelude="") for size in (16, 32)]
    assert cluster.statuses() == [1, 1]
    for host in hosts:
        assert "the hosts differ in block_size: host 0 has 16, and host 1 has 32" in host.log


@pytest.fixture
def failures(monkeypatch):
    """Hosts in this process, which a failure must not end."""

    def fail(self, error, reason=None):
        if self._end():
            self.failed.set_result(error)

    monkeypatch.setattr(Hosts, "fail", fail)
    joining._join.cache_clear()


def joined(cluster, rank, count=2, seconds=PATIENCE):
    settings = {"nnodes": count, "node_rank": rank, "master_port": cluster.port, "distributed_timeout_seconds": seconds}
    return joining.join(EngineConfig("m", **settings))


def test_models_are_compared_by_their_contents_and_a_stray_connection_is_no_host(cluster, failures, tmp_path):
    def refusals(*folders):
        opened = [ModelFolder(folder) for folder in folders]
        with ThreadPoolExecutor() as threads:
            pairs = zip(hosts, opened, strict=True)
            checks = [threads.submit(joining.check_alike, h, EngineConfig(str(f.path)), f, f) for h, f in pairs]
            return [str(check.exception(PATIENCE)).partition(":")[0] for check in checks]

    hosts = [joined(cluster, 0)]
    with socket.create_connection(("127.0.0.1", cluster.port)) as probe:
        probe.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    hosts.append(joined(cluster, 1))
    tuned = tiny.llama_tensors()
    tuned["model.norm.weight"][0] += 1
    here, copy, other = (
        tiny.write_model(tmp_path / n, tensors=t) for n, t in {"a": None, "b": None, "c": tuned}.items()
    )
    assert refusals(here, copy) == ["None"] * 2
    assert refusals(here, other) == ["the hosts differ in the model's files"] * 2
    hosts[0].stop()
    with pytest.raises(SystemExit, match="0"):
        hosts[1].receive()


@pytest.mark.parametrize(
    ("others", "seconds", "problem"),
    [
        ([(1, 4)], PATIENCE, "the hosts differ in nnodes: host 0 has 3, and host 1 has 4"),
        ([(1, 3), (1, 3)], PATIENCE, "two hosts have node_rank 1"),
        ([], 1, "node_rank [1, 2] did not join within distributed_timeout_seconds"),
    ],
)
def test_hosts_that_do_not_make_up_the_count_are_named(cluster, failures, others, seconds, problem):
    told = [joined(cluster, 0, 3, seconds)]
    for rank, count in others:
        joining._join.cache_clear()
        told[1:] = [joined(cluster, rank, count)]
    assert {str(hosts.failed.result(PATIENCE)) for hosts in told} == {problem}


def test_jax_detects_the_hosts_only_when_asked(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **given: calls.append(given))
    monkeypatch.setattr(joining, "_join", lambda *where: where)
    found = SimpleNamespace(coordinator_address="[::1]:8476", process_id=3, num_processes=4)
    monkeypatch.setattr(devices, "global_state", found)
    monkeypatch.setattr(devices, "detect", devices.detect.__wrapped__)
    assert joining.join(EngineConfig("m", detect_hosts=True)) == ("::1", 29501, 3, 4, 600)
    with pytest.raises(ValueError, match="takes 1 devices of each host, but one has 0"):
        devices.shared_devices(Hosts(1, 2), EngineConfig("m", nnodes=2, node_rank=1, tensor_parallel_size=2))
    detected, given = calls
    assert not detected.keys() & {"coordinator_address", "cluster_detection_method"}
    assert (given["cluster_detection_method"], given["coordinator_bind_address"]) == ("deactivate", "127.0.0.1:29502")


def test_only_plain_arrays_cross_a_link():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = link.Link(socket.create_connection(listener.getsockname()))
        receiver = link.Link(listener.accept()[0])
    arrays = [np.arange(9)[::2], PLAIN_ROW.repeat(3), np.zeros(0, np.float32), np.array([2**32 - 1], np.uint32)]
    sender.send(link.encode([]) + link.encode(["kind", {"arrays": arrays}]))
    assert [(a.dtype, a.tolist()) for a in receiver.receive()[1]["arrays"]] == [(a.dtype, a.tolist()) for a in arrays]
    text, pickled = json.dumps([{"$array": "object", "bytes": 8}]).encode(), pickle.dumps("anything")
    sender.send(link._SIZES.pack(link._MARK, len(text), len(pickled)) + text + pickled)
    with pytest.raises(KeyError, match="object"):
        receiver.receive()
    sender.close()
    receiver.close()


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"node_rank": 1}, "node_rank 1 must be less than nnodes"),
        ({"detect_hosts": True, "nnodes": 2}, "detect_hosts finds nnodes"),
        ({"nnodes": 2, "weights": {}}, "a mesh or weights is not supported for a model over several hosts"),
    ],
)
def test_settings_that_several_hosts_cannot_have_are_refused_before_joining(settings, problem):
    with pytest.raises(ValueError, match=problem):
        LLM("m", **settings)


@pytest.mark.parametrize(
    ("words", "feature"),
    [
        (["perplexity", "m", "text"], "perplexity"),
        (["serve", "m", "--kv-transfer-secret", "s" * 16], "--kv-transfer-secret"),
    ],
)
def test_commands_that_several_hosts_cannot_run_are_refused_before_joining(capsys, words, feature):
    assert run([*words, "--nnodes", "2"]) == 1
    assert f"{feature} is not supported for a model over several hosts" in capsys.readouterr().err
