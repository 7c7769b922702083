"""JAX's side of several hosts: its distributed runtime, the mesh's devices, and one size for the pool."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state  # JAX has no public way to ask what it detected.
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_engine.core.config import EngineConfig
from jax_engine.kernels.interface import Backend
from jax_engine.runner.cluster.hosts import Hosts
from jax_engine.runner.cluster.link import SILENT_SECONDS, address_of
from jax_engine.weights.placement.mesh import AXIS, upload


def _initialize(seconds: int, **where: Any) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the server.
    # XLA pairs the hosts' runs by their programs' fingerprints. Those cover the call stack, which differs by host.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # JAX aborts the process when a host is silent, so our own pings must notice first, and tell the callers.
    limits: dict[str, Any] = {"heartbeat_timeout_seconds": 3 * SILENT_SECONDS, "shutdown_timeout_seconds": 30}
    try:
        jax.distributed.initialize(initialization_timeout=seconds, **limits, **where)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"JAX could not start on several hosts: {error}") from error


def detect(seconds: int) -> tuple[str, int, int]:
    """The first host's address, this one's rank, and their count, from a TPU slice, Slurm, Open MPI or Kubernetes."""
    _initialize(seconds)
    if global_state.num_processes == 1:
        raise ValueError("detect_hosts found only one host; leave it off")
    host = str(global_state.coordinator_address).rpartition(":")[0].strip("[]")
    return host, global_state.process_id, global_state.num_processes


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo announces its connections on standard output, where a command's answers go."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)


def _leave() -> None:
    jax.block_until_ready(jax.live_arrays())  # A step that was never read may still need the other hosts.
    jax.distributed.shutdown()


def shared_devices(hosts: Hosts, config: EngineConfig) -> list[jax.Device]:
    """Starts JAX on all the hosts, and returns an equal number of each one's devices, grouped by host."""
    size = config.tensor_parallel_size
    if size % hosts.count:
        raise ValueError(f"tensor_parallel_size counts the devices of all {hosts.count} hosts, so it cannot be {size}")
    if not config.detect_hosts:
        address = address_of(config.master_addr, config.master_port + 1)
        _initialize(
            config.distributed_timeout_seconds,
            coordinator_address=address,
            coordinator_bind_address=address,
            num_processes=hosts.count,
            process_id=hosts.rank,
            cluster_detection_method="deactivate",
        )
    hosts.leave = _leave
    per_host = size // hosts.count
    by_host = [[device for device in jax.devices() if device.process_index == rank] for rank in range(hosts.count)]
    if (fewest := min(map(len, by_host))) < per_host:
        raise ValueError(f"tensor_parallel_size {size} takes {per_host} devices of each host, but one has {fewest}")
    devices = [device for host_devices in by_host for device in host_devices[:per_host]]
    # The first collective connects the hosts, and waits only briefly. So one is run now, before any host can fall far
    # behind in loading or compiling.
    hosts.gather(None)
    with _stdout_to_stderr():
        upload(np.zeros(size, np.int32), NamedSharding(Mesh(devices, (AXIS,)), P(AXIS))).sum().block_until_ready()
    return devices


def agreed_pool(hosts: Hosts, backend: Backend, device: jax.Device, fitting: Sequence[int]) -> list[int]:
    """The least of each of the cache's sizes on any host.

    Each host samples for itself and feeds the token to its next step, so they must also all round alike.
    """
    facts = {
        "the kind of device": device.device_kind,
        "kernel_backend": backend.name,
        "JAX_ENGINE_CPU_ISA": getattr(backend, "instruction_set", None),
        "the kernels that failed the self-check": list(getattr(backend, "failed", ())),
    }
    hosts.agree(facts)
    return [min(sizes) for sizes in zip(*hosts.gather(list(fitting)), strict=True)]
