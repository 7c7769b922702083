"""The process that tries a structure: its limits, and who is blamed when it dies."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.structure import Structure
from jax_engine.text.grammar import trial

PLAIN = Structure("regex", "a", False, None)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


@pytest.fixture(autouse=True)
def no_process_is_kept():
    trial._end_idle()
    yield
    trial._end_idle()


def translating_with(monkeypatch, statement):
    setup = f"import os, {trial.__name__} as trial\ndef translate(*_):\n    {statement}\ntrial.translate = translate\n"
    monkeypatch.setattr(trial, "_MAIN", trial._MAIN.replace("\nserve()", f"\n{setup}serve()"))


@pytest.mark.parametrize("statement", ["int('secret')", f"os.kill(os.getpid(), {signal.SIGKILL:d})", "os._exit(0)"])
def test_an_internal_error_is_not_blamed_on_the_caller(monkeypatch, statement):
    translating_with(monkeypatch, statement)
    with pytest.raises(RuntimeError) as fault:
        trial.try_structure(PLAIN)
    assert "secret" not in str(fault.value)


@on_linux
def test_a_trial_cannot_take_half_a_gibibyte(monkeypatch):
    translating_with(monkeypatch, "bytearray(300 << 20)")
    with pytest.raises(InvalidRequestError, match=r"^structured_outputs\.regex is refused: .*256 MiB") as refusal:
        trial.try_structure(PLAIN)
    assert refusal.value.field == "structured_outputs.regex"


@on_linux
def test_a_process_that_has_grown_is_not_kept(monkeypatch):
    translating_with(monkeypatch, "trial.held = b'x' * (64 << 20); return 'start: /a/'")
    assert "/a/" in trial.try_structure(PLAIN) and trial._idle.empty()


@on_linux
def test_a_trial_gives_way_to_the_engine_and_holds_none_of_its_sockets():
    with socket.socket() as connection:
        connection.set_inheritable(True)
        trial.try_structure(PLAIN)
    (process,) = trial._idle.queue
    assert sorted(entry.name for entry in Path(f"/proc/{process.pid}/fd").iterdir()) == ["0", "1", "2"]
    assert "numpy" not in Path(f"/proc/{process.pid}/maps").read_text()  # Its buffers would count against the limit.
    our_niceness = os.getpriority(os.PRIO_PROCESS, 0)
    assert os.getpriority(os.PRIO_PROCESS, process.pid) == min(our_niceness + 10, 19)
    assert os.getsid(process.pid) == os.getsid(0)  # Linux shares the CPU among sessions before it weighs priorities.
