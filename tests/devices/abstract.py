"""Devices that can be compiled for on a machine that has none, and what ptxas says of each GPU kernel.

GPUs need JAX's CUDA plugin and the nvcc wheel. TPUs need libtpu. Import this before JAX starts a back end.
"""

import os
import re
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass

import jax
from jax.experimental import topologies

# The plugins read these when they are first used. By default, libtpu asks a cloud metadata address which TPU it has.
os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_LOG_DIR="disabled")
os.environ.update(TF_CPP_MIN_LOG_LEVEL="0", TF_CPP_VMODULE="subprocess_compilation=3")  # logs what ptxas prints
os.environ["JAX_PLATFORMS"] = "cpu"
jax.config.update("jax_platforms", "cpu")

# XLA's own figures for each card. Only the newer CUDA plugins hold them, and in a form that the oldest cannot read.
_ANY_GPU = """
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048 shared_memory_per_block: 49152
    registers_per_core_limit: 65536 registers_per_block_limit: 65536
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
"""
GPUS = {
    "A100": """
        cuda_compute_capability { major: 8 }
        core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.41
        shared_memory_per_core: 167936 shared_memory_per_block_optin: 166912
        l2_cache_size: 41943040 device_memory_size: 85100068864 memory_bandwidth: 2039040000000
    """,
    "H100": """
        cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448
        l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
    """,
    "B200": """
        cuda_compute_capability { major: 10 feature_extension: ACCELERATED_FEATURES }
        core_count: 148 fpus_per_core: 128 clock_rate_ghz: 1.965
        shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448
        l2_cache_size: 132644864 device_memory_size: 191502876672 memory_bandwidth: 7672320000000
    """,
}
TPUS = ("v5e", "v6e")

_REPORT = re.compile(
    r"Compiling entry function '([^']+)'.*?(\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers",
    re.DOTALL,
)


def devices(name, count=1):
    """Up to four devices of one host. To compile for them, give every argument's shape a sharding over them."""
    if name in TPUS:
        return topologies.get_topology_desc(f"{name}:2x2", "tpu").devices[:count]
    card = f'platform_name: "CUDA" device_description_str: "NVIDIA {name}" gpu_device_info {{{_ANY_GPU}{GPUS[name]}}}'
    return topologies.get_topology_desc("", "cuda", target_config=card, topology=f"1x1x{count}").devices


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spilled_bytes: int


@contextmanager
def assembled_kernels():
    """Gives a list that, after the block, holds each GPU kernel compiled in it: Pallas's and XLA's own."""
    kernels = []
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        terminal = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield kernels
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
            log.seek(0)
            text = log.read()
            sys.stderr.writelines(line for line in text.splitlines(keepends=True) if re.match(r"[EF]\d{4} ", line))
    for name, stores, loads, registers in _REPORT.findall(text):
        kernels.append(Kernel(name, int(registers), int(stores) + int(loads)))
