"""Real processes as the hosts of one model, all on loopback."""

import random
import socket
import subprocess
import sys
from contextlib import ExitStack

from tests.compilation import UNOPTIMISED
from tests.serve.rig import MAIN, PATIENCE, ROOT, environment, wait_until

# Gloo would listen on whatever address the machine's name resolves to.
ON_LOOPBACK = """
import functools
from jaxlib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
"""


def free_ports():
    """The first of two neighbours, below those that the system hands out."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        try:
            with socket.create_server(("127.0.0.1", port)), socket.create_server(("127.0.0.1", port + 1)):
                return port
        except OSError:
            continue


class Host:
    def __init__(self, folder, rank, program, arguments):
        self._log, self._output = folder / f"host-{rank}.log", folder / f"host-{rank}.out"
        variables = {name: value for name, value in environment(folder).items() if "_proxy" not in name.lower()}
        variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "JAX_ENGINE_CPU_THREADS": "1"}
        variables["XLA_FLAGS"] = " ".join(f"--{name}={value}".lower() for name, value in UNOPTIMISED.items())
        with self._log.open("w") as log, self._output.open("w") as output:
            command = [sys.executable, "-c", program, *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=output, stderr=log, env=variables, cwd=ROOT)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def output(self):
        return self._output.read_text()

    def wait_for(self, words):
        wait_until(lambda: words in self.log or self.process.poll() is not None)
        assert words in self.log, self.log

    def status(self):
        return self.process.wait(PATIENCE)


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.port = free_ports()
        self.hosts = []

    def start(self, program, *arguments):
        host = Host(self.folder, len(self.hosts), program, arguments)
        self.hosts.append(host)
        self.callback(host.process.wait)
        self.callback(host.process.kill)
        return host

    def command(self, *words, rank=None, count=2, prelude=ON_LOOPBACK):
        rank = len(self.hosts) if rank is None else rank
        flags = ["--nnodes", count, "--node-rank", rank, "--master-addr", "127.0.0.1", "--master-port", self.port]
        return self.start(f"{prelude}\n{MAIN}", *words, *flags)

    def statuses(self):
        return [host.status() for host in self.hosts]
