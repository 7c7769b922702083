"""Measures this machine's ceilings: how fast all its cores read memory, and multiply and add. It needs `c++`."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.cpu.sources import FOLDER, INSTRUCTION_SETS


class Ceilings:
    """Compiles ceilings.cpp for a back end's instruction set, and runs it on as many threads as that back end uses."""

    def __init__(self, backend: CpuBackend) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(__file__).with_suffix(".cpp")
            library = f"{folder}/ceilings.so"
            flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{FOLDER}", *INSTRUCTION_SETS[backend.instruction_set]]
            subprocess.run(["c++", *flags, source, "-o", library], check=True)
            self._library = ctypes.CDLL(library)
        self._threads = backend.threads
        self._pool = ThreadPoolExecutor(backend.threads)
        self._memory = np.ones((backend.threads, 2**30 // backend.threads), np.uint8)

    def _rate(self, name: str, arguments: Callable[[int], tuple[object, ...]]) -> float:
        function = self._library[name]
        function.restype = ctypes.c_double
        start = time.perf_counter()
        done = sum(self._pool.map(lambda thread: function(*arguments(thread)), range(self._threads)))
        return done / (time.perf_counter() - start)

    def bytes_per_second(self) -> float:
        """Takes the best of three ways, since prefetching and several streams each help only some processors."""
        return max(self._read_rate(streams, ahead) for streams, ahead in ((1, 0), (1, 4096), (4, 0)))

    def _read_rate(self, streams: int, ahead: int) -> float:
        sizes = [ctypes.c_int64(size) for size in (self._memory.shape[1], streams, ahead)]
        return self._rate("read_memory", lambda thread: (ctypes.c_void_p(self._memory[thread].ctypes.data), *sizes))

    def operations_per_second(self, arithmetic: str) -> float:
        return self._rate(f"multiply_{arithmetic}", lambda _: (ctypes.c_int64(4_000_000),))
