"""How the hosts find each other, and check that they are about to run one model."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from queue import Empty, SimpleQueue

from jax_engine import __version__
from jax_engine.core.config import HOST_SETTINGS, SOURCE_SETTINGS, EngineConfig
from jax_engine.runner.cluster.hosts import Hosts, in_background
from jax_engine.runner.cluster.link import Link, address_of
from jax_engine.weights.fingerprint import file_digests, sampled_digest
from jax_engine.weights.folder import TOKENIZER_FILES, ModelFolder

logger = logging.getLogger(__name__)

# These may differ between hosts. The model and the tokenizer are compared by their contents, wherever they lie.
_PER_HOST_SETTINGS = (*HOST_SETTINGS, *SOURCE_SETTINGS, "tokenizer", "compilation_cache_dir", "log_level")

_hosts: Hosts | None = None


def _admit(hosts: Hosts, arrivals: SimpleQueue[tuple[int, int, Link]], seconds: int, close: Callable[[], None]) -> None:
    """The first host accepts other hosts until every rank has joined, and then closes its port."""
    deadline = time.monotonic() + seconds
    awaited = set(range(1, hosts.count))
    try:
        while awaited:
            rank, count, link = arrivals.get(timeout=max(deadline - time.monotonic(), 0))
            hosts.add(rank, link)  # Even a host that is about to be refused is added, so that it hears why.
            if count != hosts.count:
                raise ValueError(f"the hosts differ in nnodes: host 0 has {hosts.count}, and host {rank} has {count}")
            if rank not in awaited:
                raise ValueError(f"two hosts have node_rank {rank}")
            awaited.remove(rank)
        hosts.joined.set_result(None)
    except Empty:
        hosts.fail(ValueError(f"node_rank {sorted(awaited)} did not join within distributed_timeout_seconds"))
    except ValueError as error:
        hosts.fail(error)
    close()


def _join(host: str, port: int, rank: int, count: int, seconds: int) -> Hosts:
    from jax_engine.runner.cluster import streams  # An engine on one host need not wait for gRPC to import.

    hosts = Hosts(rank, count)
    address = address_of(host, port)
    if rank:
        logger.info("Host %d of %d is joining host 0 at %s", rank, count, address)
        hosts.add(0, streams.connect(address, rank, count, seconds))
    else:
        arrivals: SimpleQueue[tuple[int, int, Link]] = SimpleQueue()
        in_background(_admit, hosts, arrivals, seconds, streams.listen(address, arrivals.put))
        logger.info("Host 0 of %d is waiting for the others at %s", count, address)
    return hosts


def join(config: EngineConfig) -> Hosts:
    """A process joins once, however often it asks. The first host does not wait here for the others."""
    global _hosts
    if not _hosts:
        host, rank, count = config.master_addr, config.node_rank, config.nnodes
        if config.detect_hosts:
            from jax_engine.runner.cluster.devices import detect

            host, rank, count = detect(config.distributed_timeout_seconds)
        _hosts = _join(host, config.master_port, rank, count, config.distributed_timeout_seconds)
    return _hosts


def check_alike(hosts: Hosts, config: EngineConfig, folder: ModelFolder, text_folder: ModelFolder) -> None:
    """Raises on every host unless all have the same versions, settings, model and tokenizer."""
    versions = {"the version of jax-engine": __version__}
    versions |= {f"the version of {package}": version(package) for package in ("jax", "jaxlib")}
    settings = {name: value for name, value in asdict(config).items() if name not in _PER_HOST_SETTINGS}
    model = sampled_digest(folder)
    tokenizer = file_digests(text_folder, TOKENIZER_FILES)
    hosts.agree(versions | settings | {"the model's files": model, "the tokenizer's files": tokenizer})
