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
from jax_engine.runner.cluster import devices, joining, link, streams
from jax_engine.runner.cluster.hosts import Hosts
from jax_engine.weights.folder import ModelFolder
from tests import tiny
from tests.serve.rig import PATIENCE, wait_until

# It idles for longer than a host may be silent. Then its step never returns, as a collective may not, and its program
# never exits.
STUCK = """
import sys, threading, time
from types import SimpleNamespace
from jax_engine.core.engine import Engine
from jax_engine.runner.cluster import hosts, joining, link
link.SILENT_SECONDS = hosts.GRACE_SECONDS = 1
joined = joining._join("127.0.0.1", int(sys.argv[1]), 0, 2, 60)
joined.gather(None)
time.sleep(1.1)
engine = Engine(SimpleNamespace(has_work=False, groups={}, take_updates=list))
engine.on_failure = lambda: print(f"engine: {engine.failure}")
joined.failed.add_done_callback(lambda failed: engine.fail(failed.result()))
print(f"step: {engine.call(lambda: joined.order(['read'], threading.Event().wait)).exception()}")
threading.Event().wait()
"""

# It follows that host, and leads another on the next port, so that one freeze tests both ends of a stream.
FROZEN = """
import os, signal, sys
from jax_engine.runner.cluster import joining, link
link.SILENT_SECONDS = 1
leading = joining._join("127.0.0.1", int(sys.argv[1]) + 1, 0, 2, 60)
following = joining._join("127.0.0.1", int(sys.argv[1]), 1, 2, 60)
following.gather(None)
leading.gather(*following.receive())
leading.gather(None)
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_idle_hosts_stay_up_and_a_frozen_one_ends_the_others_even_in_a_stuck_step(cluster, failures, monkeypatch):
    leader = cluster.start(STUCK, cluster.port)
    cluster.start(FROZEN, cluster.port)
    monkeypatch.setattr(streams, "SILENT_SECONDS", 1)
    follower = joining._join("127.0.0.1", cluster.port + 1, 1, 2, PATIENCE)
    assert follower.gather(None) == ["read", None]
    follower._send(["value", None])
    assert "host 0 was lost" in str(follower.failed.result(PATIENCE))
    assert leader.status() == 1
    for told in ("engine", "step"):
        assert f"{told}: host 1 was lost" in leader.output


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

    class Harmless(Hosts):
        def _exit_failed(self):
            pass

    monkeypatch.setattr(joining, "Hosts", Harmless)
    monkeypatch.setattr(joining, "_hosts", None)


def joined(cluster, rank, count=2, seconds=PATIENCE):
    return joining._join("127.0.0.1", cluster.port, rank, count, seconds)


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
    everyone = [joined(cluster, 0, 3, seconds), *(joined(cluster, rank, count) for rank, count in others)]
    assert {str(hosts.failed.result(PATIENCE)).removeprefix("host 0 failed: ") for hosts in everyone} == {problem}


def test_the_first_hosts_port_is_its_own_until_all_have_joined_and_their_links_outlast_it(cluster, failures):
    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", cluster.port))

    with pytest.raises(ConnectionError, match=f"host 0 did not answer at 127.0.0.1:{cluster.port}"):
        joined(cluster, 1, seconds=0.05)
    first = joined(cluster, 0)
    with pytest.raises(OSError, match=f"127.0.0.1:{cluster.port}, are taken"):
        joined(cluster, 0)
    second = joined(cluster, 1)
    wait_until(is_closed)
    masks = np.arange(2**21, dtype=np.uint32)  # above gRPC's default limit
    first.order(["sample", masks], list)
    np.testing.assert_array_equal(second.receive()[1], masks)
    first.stop()


def test_a_second_model_is_refused_by_name_even_on_another_port(cluster, failures):
    joining.join(EngineConfig("m", nnodes=2, master_port=cluster.port)).claim()
    with pytest.raises(ValueError, match="only one model over several hosts"):
        LLM("m", nnodes=2, master_port=cluster.port + 1)
    joined(cluster, 1)
    joining._hosts.stop()


def test_jax_detects_the_hosts_only_when_asked(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setattr(joining, "_join", lambda *where: where)
    found = SimpleNamespace(coordinator_address="[::1]:8476", process_id=3, num_processes=4)
    monkeypatch.setattr(devices, "global_state", found)
    monkeypatch.setattr(joining, "_hosts", None)
    assert joining.join(EngineConfig("m", detect_hosts=True)) == ("::1", 29501, 3, 4, 600)
    with pytest.raises(ValueError, match="takes 1 devices of each host, but one has 0"):
        devices.shared_devices(Hosts(1, 2), EngineConfig("m", nnodes=2, node_rank=1, tensor_parallel_size=2))
    detected, explicit = calls
    assert not detected.keys() & {"coordinator_address", "cluster_detection_method"}
    assert (explicit["cluster_detection_method"], explicit["coordinator_bind_address"]) == (
        "deactivate",
        "127.0.0.1:29502",
    )


def test_only_plain_arrays_cross_a_link():
    arrays = [np.arange(9)[::2], PLAIN_ROW.repeat(3), np.zeros(0, np.float32), np.array([2**32 - 1], np.uint32)]
    kind, received = link.decode(link.encode(["a\0b", {"arrays": arrays}]))
    assert kind == "a\0b"
    assert [(a.dtype, a.tolist()) for a in received["arrays"]] == [(a.dtype, a.tolist()) for a in arrays]
    with pytest.raises(KeyError, match="object"):
        link.decode(json.dumps([{"$array": "object", "bytes": 8}]).encode() + b"\0" + pickle.dumps("anything"))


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
