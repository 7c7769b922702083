"""Devices that can be compiled for on a machine that has none, and what ptxas says of each GPU kernel.

GPUs need JAX's CUDA plugin and the nvcc wheel. TPUs need libtpu. Import this before JAX starts a back end.
"""

import mmap
import os
import re
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

# Unless it is told not to, libtpu asks a cloud metadata address which TPU it has.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_LOG_DIR="disabled")
os.environ.update(TF_CPP_MIN_LOG_LEVEL="0", TF_CPP_VMODULE="subprocess_compilation=3")  # logs what ptxas prints

from jax.experimental import topologies

GPUS = {"A100": "NVIDIA A100-SXM4-80GB", "H100": "NVIDIA H100 80GB HBM3", "B200": "NVIDIA B200"}
TPUS = ("v5e", "v6e")

_REPORT = re.compile(
    r"Compiling entry function '([^']+)'.*?(\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers",
    re.DOTALL,
)


def _description(name):
    """XLA's description of a GPU, which the CUDA plugin holds as text."""
    with Path(sysconfig.get_path("purelib"), "jax_plugins/xla_cuda13/xla_cuda_plugin.so").open("rb") as file:
        plugin = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    place = plugin.find(f'device_description_str: "{GPUS[name]}"'.encode())
    assert place >= 0, f"the CUDA plugin does not describe the {name}"
    return plugin[plugin.rfind(b"gpu_device_info {\n", 0, place) : plugin.find(b"\0", place)].decode()


def devices(name, count=1):
    """Up to four devices of one host. To compile for them, give every argument's shape a sharding over them."""
    if name in TPUS:
        return topologies.get_topology_desc(f"{name}:2x2", "tpu").devices[:count]
    return topologies.get_topology_desc("", "cuda", target_config=_description(name), topology=f"1x1x{count}").devices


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
