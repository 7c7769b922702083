import os

import psutil
import pytest

from jax_engine.kernels.cpu import allowance
from jax_engine.kernels.cpu.backend import CpuBackend

ALL = psutil.virtual_memory().total
V1 = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n0::/"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        (None, {}, 64, ALL),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, ALL),
        ("0::/", {"cpu.max": "450000 100000", "memory.max": "1000000"}, 4, 1000000),
        ("0::/", {"cpu.max": "10000 100000"}, 1, ALL),
        ("0::/", {"cpu.max": "12800000 100000"}, 64, ALL),
        ("0::/pod/a:b", {"pod/cpu.max": "300000 100000", "pod/a:b/cpu.max": "800000 100000"}, 3, ALL),
        ("0::/pod/one", {"pod/two/cpu.max": "100000 100000", "pod/one/memory.max": "4096"}, 64, 4096),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, ALL),
        (V1, {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"}, 2, ALL),
        (V1, {"memory/docker/abc/memory.limit_in_bytes": "8192", "memory/memory.limit_in_bytes": 2**63}, 64, 8192),
        ("0::/", {"memory.max": "1000000", "memory.high": "500000"}, 64, 500000),
        ("0::/", {"memory.max": "1000000", "memory.high": "max"}, 64, 1000000),
        ("0::/pod/one", {"pod/memory.high": "4096", "pod/one/memory.max": "max"}, 64, 4096),
        (V1, {"memory/memory.limit_in_bytes": 2**63, "memory/memory.stat": "hierarchical_memory_limit 4096"}, 64, 4096),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3, ALL),
    ],
)
def test_a_container_gets_only_what_its_cgroups_allow(tmp_path, monkeypatch, membership, files, cores, memory):
    for name, text in {**files, **({"membership": membership} if membership else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(allowance, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(allowance, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("JAX_ENGINE_CPU_THREADS", raising=False)
    assert (CpuBackend.from_environment().threads, allowance.usable_memory()) == (cores, memory)
