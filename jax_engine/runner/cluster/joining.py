"""How the hosts find each other, and check that they are about to run one model."""

import logging
import socket
import time
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version

from jax_engine.core.config import HOST_SETTINGS, EngineConfig
from jax_engine.model.fingerprint import fingerprint
from jax_engine.model.folder import ModelFolder
from jax_engine.runner.cluster.hosts import Hosts, in_background
from jax_engine.runner.cluster.link import SILENT_SECONDS, Link, encode

logger = logging.getLogger(__name__)

_GREETING_SECONDS = 5
# These may differ between hosts. The model and the tokenizer are compared by their contents, wherever they lie.
_OWN_SETTINGS = (*HOST_SETTINGS, "model", "revision", "tokenizer", "compilation_cache_dir")


def _greeting(connection: socket.socket) -> tuple[Link, int, int] | None:
    """With the caller's rank and count of hosts. None if it is something else, such as a probe of the port."""
    link = Link(connection)
    with suppress(Exception):
        connection.settimeout(_GREETING_SECONDS)  # The hosts that are waiting their turn hear no heartbeat yet.
        match link.receive():
            case ["hello", int(rank), int(count)]:
                connection.settimeout(SILENT_SECONDS)
                return link, rank, count
    link.close()
    return None


def _admit(hosts: Hosts, listener: socket.socket, seconds: int) -> None:
    deadline, awaited = time.monotonic() + seconds, set(range(1, hosts.count))
    try:
        while awaited:
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            if not (greeting := _greeting(listener.accept()[0])):
                continue
            link, rank, count = greeting
            if count != hosts.count or rank not in awaited:
                problem = f"the hosts differ in nnodes: host 0 has {hosts.count}, and host {rank} has {count}"
                problem = problem if count != hosts.count else f"two hosts have node_rank {rank}"
                link.send(encode(["failed", problem]))
                raise ValueError(problem)
            awaited.remove(rank)
            hosts.add(rank, link)
    except TimeoutError:
        hosts.fail(ValueError(f"node_rank {sorted(awaited)} did not join within distributed_timeout_seconds"))
    except Exception as error:
        hosts.fail(error)
    finally:
        listener.close()


def _connect(address: tuple[str, int], seconds: int) -> socket.socket:
    """The first host may start later, and its name may not resolve until then."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection(address, timeout=seconds)
        except OSError as error:
            if time.monotonic() > deadline:
                message = f"host 0 did not answer at {address[0]}:{address[1]} within distributed_timeout_seconds"
                raise ConnectionError(f"{message} ({error})") from None
        time.sleep(0.2)


@cache
def _join(host: str, port: int, rank: int, count: int, seconds: int) -> Hosts:
    hosts = Hosts(rank, count)
    if rank:
        logger.info("Host %d of %d is joining host 0 at %s:%d", rank, count, host, port)
        link = Link(_connect((host, port), seconds))
        link.send(encode(["hello", rank, count]))
        hosts.add(0, link)
        return hosts
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"cannot listen on master_addr and master_port, {host}:{port} ({error})") from None
    logger.info("Host 0 of %d is waiting for the others at %s:%d", count, host, port)
    in_background(_admit, hosts, listener, seconds)
    return hosts


def join(config: EngineConfig) -> Hosts:
    """A process joins once, however often it asks. The first host does not wait here for the others."""
    seconds = config.distributed_timeout_seconds
    if not config.detect_hosts:
        return _join(config.master_addr, config.master_port, config.node_rank, config.nnodes, seconds)
    from jax_engine.runner.cluster.devices import detect

    host, rank, count = detect(seconds)
    return _join(host, config.master_port, rank, count, seconds)


def check_alike(hosts: Hosts, config: EngineConfig, folder: ModelFolder, text_folder: ModelFolder) -> None:
    versions = {f"the version of {package}": version(package) for package in ("jax-engine", "jax", "jaxlib")}
    settings = {name: value for name, value in asdict(config).items() if name not in _OWN_SETTINGS}
    model = fingerprint(folder)
    tokenizer = model if text_folder is folder else fingerprint(text_folder)
    hosts.agree(versions | settings | {"the model's files": model, "the tokenizer's files": tokenizer})
