"""Devices that can be compiled for on a machine that has none, and what ptxas says of each GPU kernel.

GPUs need JAX's CUDA plugin and the nvcc wheel. TPUs need libtpu. Import this before JAX starts a back end.
"""

import ctypes
import os
import re
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import jax
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

from jax_engine.kernels.choose import HAS_MOSAIC
from jax_engine.kernels.gpu.card import Card

# The plugins read these when they are first used. By default, libtpu asks a cloud metadata address which TPU it has.
os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_LOG_DIR="disabled")
os.environ.update(TF_CPP_MIN_LOG_LEVEL="0", TF_CPP_VMODULE="subprocess_compilation=3")  # logs what ptxas prints
os.environ["JAX_PLATFORMS"] = "cpu"
jax.config.update("jax_platforms", "cpu")

# Each card's figures. Only the newer CUDA plugins hold them, and in a form that the oldest cannot read.
_ANY_GPU = """
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048 shared_memory_per_block: 49152
    registers_per_core_limit: 65536 registers_per_block_limit: 65536
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
"""
_VERSIONS = (
    'driver_version: "13.0.0" runtime_version: "13.0.0"'  # Without them, XLA keeps our calls out of CUDA graphs.
)
GPUS = {
    "A100": """
        cuda_compute_capability { major: 8 }
        core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.41
        shared_memory_per_core: 167936 shared_memory_per_block_optin: 166912
        l2_cache_size: 41943040 device_memory_size: 85100068864 memory_bandwidth: 2039040000000
    """,
    "L4": """
        cuda_compute_capability { major: 8 minor: 9 }
        core_count: 58 fpus_per_core: 128 clock_rate_ghz: 2.04
        shared_memory_per_core: 102400 shared_memory_per_block_optin: 101376
        l2_cache_size: 50331648 device_memory_size: 23570219008 memory_bandwidth: 300048000000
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
_CODE = re.compile(r"^\.text\.(\w+):$(.*?)(?=^//-----|^ptxas info|\Z)", re.DOTALL | re.MULTILINE)
_COMPLAINT = re.compile(r"^[EF]\d{4} |Performance Loss")  # ptxas says the last when it runs `wgmma`s one at a time.


def devices(name, count=1):
    """Up to four devices of one host. To compile for them, give every argument's shape a sharding over them.

    Mosaic keeps to the first card that it compiles for, so each card needs a process of its own.
    """
    if name in TPUS:
        return topologies.get_topology_desc(f"{name}:2x2", "tpu").devices[:count]
    if (first := os.environ.setdefault("ABSTRACT_GPU", name)) != name:
        raise RuntimeError(f"this process compiles for the {first}, so it cannot for the {name}; select one with -k")
    figures = _ANY_GPU + GPUS[name] + (_VERSIONS if HAS_MOSAIC else "")
    card = f'platform_name: "CUDA" device_description_str: "NVIDIA {name}" gpu_device_info {{{figures}}}'
    found = topologies.get_topology_desc("", "cuda", target_config=card, topology=f"1x1x{count}").devices
    if HAS_MOSAIC:
        from jax.experimental.mosaic.gpu import utils

        utils._infer_arch = lambda: Card.of(found[0]).capability  # Mosaic takes every abstract card for an H100.
    return found


@dataclass(frozen=True)
class Kernel:
    """`code` is the SASS of a Mosaic kernel, if it was asked for."""

    name: str
    is_mosaic: bool
    registers: int
    spilled_bytes: int
    code: str = field(repr=False)


@contextmanager
def _output_to(file):
    """The compilers write to the process's own descriptors."""
    sys.stdout.flush()
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in kept:
        os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        for descriptor, copy in kept.items():
            os.dup2(copy, descriptor)
            os.close(copy)


@contextmanager
def assembled_kernels(disassemble=False):
    """Gives a list that, after the block, holds each GPU kernel compiled in it: Mosaic's and XLA's own."""
    kernels, variables = [], {"MOSAIC_GPU_DUMP_SASS": "1"} if disassemble else {}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            with _output_to(log), mock.patch.dict(os.environ, variables):
                yield kernels
        finally:
            log.seek(0)
            text = log.read()
            sys.stderr.writelines(line for line in text.splitlines(keepends=True) if _COMPLAINT.search(line))
    code = dict(_CODE.findall(text))
    for name, stores, loads, registers in _REPORT.findall(text):
        short, spilled = name.removesuffix("_mosaic_gpu_kernel"), int(stores) + int(loads)
        kernels.append(Kernel(short, short != name, int(registers), spilled, code.get(name, "")))


def compile_for(name, function, *shapes, disassemble=False, **jit_options):
    """Compiles `function(card, *arrays)` for one GPU. Gives the executable and its kernels.

    Mosaic assembles a kernel once in a process, so a second program with the same kernel does not list it.
    """
    (device,) = devices(name)
    place = SingleDeviceSharding(device)
    arguments = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place), shapes)
    lowered = jax.jit(partial(function, Card.of(device)), **jit_options).lower(*arguments)
    with assembled_kernels(disassemble) as kernels:
        return lowered.compile(), kernels
