"""The command as a process: signals, pipes and encodings."""

import os
import signal
import subprocess
import sys

import pytest

from tests.serve.rig import MAIN, PATIENCE, ROOT, environment

# Stands in for a command's work. Python prints an exception raised in a finaliser or a collector's hook, and goes on.
INTERRUPT_IN_A_FINALISER = """
import signal
from jax_engine.cli import generate
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
generate.run = lambda _: bool(Interrupted())
"""


@pytest.fixture
def process(cache_home):
    def process(*words, prelude="pass", stdout=subprocess.PIPE, **variables):
        command = [sys.executable, "-c", f"{prelude}\n{MAIN}", *words, "--max-num-batched-tokens", "32"]
        options = {"env": environment(cache_home) | variables, "cwd": ROOT, "timeout": PATIENCE}
        return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, **options)

    return process


@pytest.mark.parametrize("words", [("generate", "nobody/nothing", "hi"), ("serve", "nobody/nothing", "--grpc-port=0")])
def test_wrong_hub_name_is_one_line(words, process):
    ended = process(*words)
    (line,) = ended.stderr.decode().splitlines()
    assert ended.returncode == 1
    assert "nobody/nothing" in line


def test_ctrl_c_ends_the_command_in_silence_wherever_it_lands(process):
    ended = process("generate", "model", "hi", prelude=INTERRUPT_IN_A_FINALISER)
    assert (ended.returncode, ended.stderr) == (-signal.SIGINT, b"")


def test_closed_pipe_ends_the_command_in_silence(process, tiny_folder):
    reader, writer = os.pipe()
    os.close(reader)
    ended = process("generate", tiny_folder, "hi", stdout=writer)
    os.close(writer)
    assert ended.returncode == 141
    assert ended.stderr.splitlines()[-1].startswith(b"Loaded")


def test_characters_that_the_terminal_lacks_are_replaced(process):
    prelude = "from jax_engine.cli import generate; generate.run = lambda _: print('caf\\xe9')"
    ended = process("generate", "model", "hi", prelude=prelude, PYTHONIOENCODING="ascii")
    assert (ended.returncode, ended.stdout) == (0, b"caf?\n")
