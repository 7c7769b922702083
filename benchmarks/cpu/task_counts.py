"""A build of the native kernels that counts the instructions of each task. It needs `g++` and a processor with AVX2."""

import ctypes
import heapq
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax

from jax_engine.kernels.cpu import library
from jax_engine.kernels.cpu.sources import FOLDER, INSTRUCTION_SETS, source_hash

INSTRUCTION_SET = "avx2"
_COMPILER = ["g++", "-std=c++17", "-O2", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
# In assembly: instructions with no label among them, and no jump before the last.
_BASIC_BLOCK = re.compile(r"(?:^\t(?!j|ret)[a-z].*\n)*^\t[a-z].*\n", re.MULTILINE)
_ADD = "pushq %rax; movq instructions(%rip), %rax; leaq {}(%rax), %rax; movq %rax, instructions(%rip); popq %rax\n"
_Report = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)


class Count(NamedTuple):
    """What one kernel call costs."""

    path: int  # the instructions from its start to its end, if all threads run at one rate and meet at no cost
    barriers: int  # the jobs that threads share. Each ends when all its tasks have.


def longest_thread(threads: int, tasks: list[int]) -> int:
    """Deals out tasks as native/threads.cpp does: a thread takes its own share in order, and then the next threads'."""
    threads = min(threads, len(tasks))
    shares = [iter(tasks[len(tasks) * t // threads : len(tasks) * (t + 1) // threads]) for t in range(threads)]
    clocks = [(0, thread) for thread in range(threads)]
    for _ in tasks:
        clock, thread = clocks[0]
        task = next(task for share in shares[thread:] + shares[:thread] for task in share)
        heapq.heapreplace(clocks, (clock + task, thread))
    return max(clocks)[0]


def _build(folder: Path) -> Path:
    options = [*INSTRUCTION_SETS[INSTRUCTION_SET], f"-DINSTRUCTION_SET={INSTRUCTION_SET}", "-Drun_tasks=count_tasks"]
    # The counting pushes a register, so the kernels must keep nothing below the stack pointer.
    command = [*_COMPILER, *options, "-mno-red-zone", "-S", FOLDER / "kernels.cpp", "-o", "-"]
    assembly = subprocess.check_output(command, text=True)
    counted = folder / "kernels.s"
    counted.write_text(_BASIC_BLOCK.sub(lambda block: _ADD.format(block[0].count("\n")) + block[0], assembly))
    sources = [counted, FOLDER / "ffi.cpp", FOLDER / "threads.cpp", Path(__file__).with_suffix(".cpp")]
    options = [f"-I{FOLDER}", "-isystem", jax.ffi.include_dir(), f'-DSOURCE_HASH="{source_hash()}"']
    subprocess.run([*_COMPILER, *options, "-shared", "-pthread", *sources, "-o", folder / "counted.so"], check=True)
    return folder / "counted.so"


class TaskCounter:
    """Registers the counting kernels with XLA, so it must exist before anything loads the usual ones."""

    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(library, "_PATH", _build(Path(folder))):
            self._library = library.load_library()
        self._library.take_serial_instructions.restype = ctypes.c_int64
        self._jobs: list[int] = []
        self._report = _Report(lambda threads, tasks, count: self._jobs.append(longest_thread(threads, tasks[:count])))
        self._library.report_jobs_to(self._report)

    def count(self, run: Callable[[], object]) -> Count:
        self._jobs.clear()
        self._library.take_serial_instructions()
        jax.block_until_ready(run())
        return Count(self._library.take_serial_instructions() + sum(self._jobs), len(self._jobs))
