"""Tries each new grammar in another process.

A few kilobytes of references can overflow llguidance's native stack or take it exponential time, and neither can be
caught or stopped in the process where it happens. Only a grammar that has passed here is compiled in ours.
"""

import atexit
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, Full, LifoQueue

from llguidance import LLTokenizer

from jax_engine.text.grammar.compiled import Compiled
from jax_engine.text.grammar.translate import translate

MAX_CPU_SECONDS = 1
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # a quarter of what a thread of ours has

# The package's own __init__ is passed over, since it takes ten times as long to import as this module.
_MAIN = f"""
import sys, types
package = sys.modules["jax_engine"] = types.ModuleType("jax_engine")
package.__path__, sys.path = sys.argv[1:2], sys.argv[2:]
from {__name__} import serve
serve()
"""

_idle: "LifoQueue[subprocess.Popen[bytes]]" = LifoQueue(maxsize=4)


def _verdict(tokenizer: LLTokenizer, line: bytes) -> dict[str, str]:
    try:
        structure = json.loads(line)
        Compiled(tokenizer, translate(*structure, special_token="<[1]>"))  # The model's own are unknown here.
        return {"source": translate(*structure)}
    except RecursionError:
        return {"fault": "it is nested too deeply"}
    except Exception as error:  # The GBNF converter raises no narrower type.
        return {"fault": str(error)[:500] or type(error).__name__}


def serve() -> None:
    """The trial process. It answers each line with a line, or dies of it, and ends when its input does."""
    import resource

    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES):
        with suppress(ValueError):  # It is lower already, or this system has no such limit.
            resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    tokenizer, thread = LLTokenizer("byte"), ThreadPoolExecutor(1)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        print(json.dumps(thread.submit(_verdict, tokenizer, line).result()), flush=True)


def _take() -> "subprocess.Popen[bytes]":
    with suppress(Empty):
        while (process := _idle.get_nowait()).poll() is not None:
            _end(process)
        return process
    return subprocess.Popen(
        [sys.executable, "-I", "-c", _MAIN, Path(__file__).parents[2], *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # It could quote the grammar.
        start_new_session=True,  # Ctrl-C is for the program that started it.
    )


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


@atexit.register
def _end_idle() -> None:
    while not _idle.empty():
        _end(_idle.get())


def _refusal(structure: Sequence[object], cause: str) -> ValueError:
    from jax_engine.core.checks import InvalidRequestError  # It imports NumPy, which the trial process does without.

    field = f"structured_outputs.{structure[0]}"
    return InvalidRequestError(field, f"{field} is refused: {cause}")


def tried(structure: Sequence[object]) -> str:
    """The grammar for a `Structure`, or a refusal that gives the cause."""
    process = _take()
    assert process.stdin and process.stdout
    try:
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(structure).encode() + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()).endswith(b"\n"):
            if process.wait() >= 0:
                raise RuntimeError(f"the process that tries grammars exited with status {process.returncode}")
            if process.returncode == -signal.SIGPROF:
                raise _refusal(
                    structure, f"it is too complex: compiling it takes more than {MAX_CPU_SECONDS} s of CPU time"
                )
            raise _refusal(structure, "it is too complex: its references are nested too deeply, or expand too far")
    except BaseException:
        _end(process)
        raise
    try:
        _idle.put_nowait(process)
    except Full:
        _end(process)
    verdict = json.loads(line)
    if "fault" in verdict:
        raise _refusal(structure, verdict["fault"])
    return verdict["source"]
