"""What benchmarks/gpu.py does when something goes wrong. `.ci/rehearse` runs all of it with nothing wrong."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu_trial import summary
from benchmarks.gpu_trial.journal import Journal
from benchmarks.gpu_trial.kernels import check_kernel, sanitize_kernel
from benchmarks.gpu_trial.sizes import LONG_DECODE, REAL, TOY
from benchmarks.gpu_trial.sweep import descend
from benchmarks.gpu_trial.timings import least_work
from benchmarks.gpu_trial.trial import Trial
from benchmarks.gpu_trial.workloads.rows import Combine
from jax_engine.kernels.gpu.card import tile_table
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture

ROOT = Path(__file__).parents[3]


@pytest.fixture
def trial(tmp_path):
    return Trial(TOY, True, 1, (), Journal(tmp_path / "journal"), tmp_path, tmp_path, None, "kernels", "job")


FAULTS = {
    "none": lambda sums: sums,
    "a column is wrong": lambda sums: sums.at[:, 77].multiply(1.5),
    "a row is a little off": lambda sums: sums.at[2].multiply(1.1),
    "padding is read": lambda sums: sums.at[0, 0].add(0 * sums[-1, 0]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_xla_stands_in_for_a_kernel_that_fails_its_check(trial, fault, monkeypatch, quick_compilation):
    class Kernels(XlaBackend):
        def combine(self, *arguments):
            return FAULTS[fault](super().combine(*arguments))

    monkeypatch.setattr(Trial, "kernels", lambda *_: Kernels())
    check_kernel(Combine(3, 2, 128), trial)
    assert getattr(trial.working_backend(), "failed", ()) == (() if fault == "none" else ("combine",))
    assert ("--without combine" in summary.brief(trial)) == (fault != "none")


@pytest.mark.parametrize(
    ("report", "blamed"),
    [("========= Invalid __global__ write of size 4 bytes", ("norm",)), ("Device not supported", ())],
)
def test_only_a_bad_access_under_the_sanitizer_is_the_kernels_fault(trial, tmp_path, monkeypatch, report, blamed):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(f"#!/bin/sh\necho '{report}'\nexit 1\n")
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    sanitize_kernel("norm", trial)
    assert [case["outcome"] for case in trial.journal.cases()] == ["failed"]
    assert trial.failed_operations() == blamed


JOBS = """
import os, sys, time
from functools import partial
from pathlib import Path
from benchmarks.gpu_trial.jobs import Job, Wave, run_wave
from benchmarks.gpu_trial.journal import Journal
from benchmarks.gpu_trial.sizes import TOY
from benchmarks.gpu_trial.trial import Trial

def cases(*works_and_trial):
    *works, trial = works_and_trial
    for index, work in list(enumerate(works))[len(trial.journal.cases(job=trial.job)):]:
        with trial.case(str(index), operation=trial.job):
            work()

def hang():
    (out / "hanging").touch()
    time.sleep(1000)

# The clock jumps past every deadline once a job hangs, so that no outcome depends on how fast this machine is.
out, clock = Path(sys.argv[1]), time.monotonic
time.monotonic = lambda: clock() + 1000 * (out / "hanging").exists()
trial = Trial(TOY, False, 1, (), Journal(out / "journal"), out, out, None, "kernels")
crash = partial(os._exit, 3)
run_wave(trial, Wave([
    Job("raises", partial(cases, lambda: 1 / 0, int), 500),
    Job("crashes", partial(cases, int, crash, int), 500),
    Job("resumes", partial(cases, crash, int, crash, int), 500, resumes=True),
    Job("hangs", partial(cases, hang), 500),
    Job("works", partial(cases, int), 500),
]), time.monotonic() + 5000)
(out / "hanging").unlink()
run_wave(trial, Wave([Job("is cut", partial(cases, hang), 5000), Job("waits", int, 1)]), time.monotonic() + 500)
"""


def test_a_job_that_crashes_or_hangs_does_not_stop_the_others(trial, tmp_path):
    subprocess.run([sys.executable, "-c", JOBS, tmp_path], cwd=ROOT, check=True)
    outcomes = {}
    for case in trial.journal.cases():
        outcomes.setdefault(case["job"], []).append(case["outcome"])
    assert outcomes == {
        "raises": ["failed", "ok"],
        "crashes": ["ok", "died"],
        "resumes": ["rejected", "ok", "rejected", "ok"],
        "hangs": ["hung"],
        "works": ["ok"],
        "is cut": ["unfinished"],
        "waits": ["unfinished"],
    }
    assert trial.failed_operations() == ("crashes", "hangs", "raises")
    assert "in hang" in (tmp_path / "log.txt").read_text()


def test_the_sweep_finds_the_fastest_tiles_that_work():
    def seconds_of(tiles):
        if tiles["keys"] > 128:
            failed.append(tiles["keys"])
            return None
        return 1 + abs(np.log2(tiles["keys"] / 512)) + abs(tiles["stages"] - 3) / 2

    kept = []
    failed = []
    descend({"keys": 16, "stages": 5}, seconds_of, kept.append)
    assert kept[-1] == {"keys": 128, "stages": 3}
    assert failed == [256]


@pytest.mark.parametrize("sizes", [REAL, TOY], ids=["real", "toy"])
def test_every_use_in_the_tile_table_is_swept_and_every_kernel_checked(sizes):
    assert sizes.tuned.keys() == tile_table().keys()
    assert {workload.operation for workload in sizes.workloads} == set(REAL.sanitized)
    assert len({workload.name for workload in sizes.workloads}) == len(sizes.workloads)


def test_the_summary_sets_figures_beside_their_targets_and_writes_the_best_tiles(trial):
    def record(stage, job, name, **figures):
        replace(trial, stage=stage, job=job).record(name, "ok", **figures)

    trial = replace(trial, sizes=REAL, is_rehearsal=False)
    table = {"sampler": {"sm_80": {"split": 1}, "sm_90": {"split": 1}}}
    record("machine", "machine", "versions", device="H100", generation="sm_90", jax="", python="", tiles=table)
    record("machine", "machine", "ceilings", copy_bytes_per_second=3e12, read_bytes_per_second=1, flops_per_second=8e14)
    llama = REAL.models[0].name
    decode = "decode, {} at {}".format(*REAL.decodes[0])
    record("timings", llama, decode, seconds=5.5e-3, bytes=15e9, flops=15e9)
    record("timings", f"{llama}, batch invariant", decode, seconds=6.6e-3, bytes=15e9, flops=15e9)
    record("timings", llama, f"prefill of {REAL.long_prompt}", seconds=0.25, bytes=15e9, flops=1.4e14)
    record("timings", LONG_DECODE.name, "kernel", seconds=1e-4, bytes=2.7e8, flops=1e9)
    record("sweep", "sampler", "best", chosen={"split": 2}, seconds=1e-5)
    summary.write(trial)
    printed = summary.brief(trial)
    assert "5.50 ms (H100 target 5.6 ms: met), 91% of the memory rate" in printed
    assert "+20.0% on the default (H100 target 10%: MISSED)" in printed
    assert "70% of the bf16 rate (H100 target 75%: MISSED)" in printed
    assert "90% of the memory rate (H100 target 85%: met)" in printed
    swept = json.loads((trial.out / "tiles.json").read_text())
    assert swept == {"sampler": {"sm_80": {"split": 1}, "sm_90": {"split": 2}}}


@pytest.mark.parametrize(("name", "weights"), [("Llama-3.1-8B", 8.03e9 - 0.525e9), ("Qwen3-30B-A3B", 3.35e9 - 0.311e9)])
def test_the_least_work_for_a_token_is_the_published_active_weights_less_the_embedding(name, weights):
    config = json.loads((ROOT / "tests" / "devices" / "configs" / f"{name}.json").read_text())
    model = Decoder(read_architecture(config), jnp.bfloat16)
    assert least_work(model, model, 1, 1, 1) == pytest.approx({"bytes": 2 * weights, "flops": 2 * weights}, rel=0.01)
