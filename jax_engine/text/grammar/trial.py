"""Translates and compiles each new grammar in another process, before the engine's process touches it.

A few kilobytes of references can overflow llguidance's native stack or take it exponential time, and neither can be
caught or stopped inside the process where it happens. So a child process tries the grammar first, with limits on its
CPU time and memory. If the child dies, only that request is refused. A few idle children are kept for later grammars.
"""

import atexit
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, Full, LifoQueue
from typing import TYPE_CHECKING, Any

from llguidance import LLTokenizer

from jax_engine.text.grammar.compiled import check_compiles
from jax_engine.text.grammar.lark import without_special_tokens
from jax_engine.text.grammar.rules import SET_ITEM, GrammarError, with_unmerged_unions
from jax_engine.text.grammar.strings import forget_patterns
from jax_engine.text.grammar.translate import as_source, translate

if TYPE_CHECKING:  # These import NumPy, which the trial process does without.
    from jax_engine.core.request.structure import Structure

MAX_CPU_SECONDS = 10
_CHARACTERS_PER_CPU_SECOND = 50_000  # Tools' schemas compile several times as fast as this.
MAX_MEMORY_BYTES = 256 << 20  # It also bounds the compiled grammar that our own process then keeps.
_IDLE_MEMORY_BYTES = 48 << 20  # A process that has grown past this is not kept for the next grammar.
_STACK_BYTES = 2 << 20  # a quarter of what a thread has in the engine's process
_MAX_PYTHON_FRAMES = 5000
_NICENESS = 10

_TOO_LARGE = f"it is too complex: it is nested too deeply, or takes more than {MAX_MEMORY_BYTES >> 20} MiB to compile"
# A stack overflow gives SIGSEGV or SIGBUS, and Rust aborts when it runs out of memory. The grammar is not to blame for
# any other kind of exit.
_CAUSES_OF_DEATH = {
    "SIGPROF": "it is too complex: compiling it takes more CPU time than a structure of its size may",
    "SIGSEGV": _TOO_LARGE,
    "SIGBUS": _TOO_LARGE,
    "SIGABRT": _TOO_LARGE,
}

# The child skips jax_engine/__init__.py, which takes ten times as long to import as this module.
_MAIN = f"""
import sys, types
package = sys.modules["jax_engine"] = types.ModuleType("jax_engine")
package.__path__, sys.path = sys.argv[1:2], sys.argv[2:]
from {__name__} import serve
serve()
"""

_idle: "LifoQueue[subprocess.Popen[bytes]]" = LifoQueue(maxsize=4)


def _fault(tokenizer: LLTokenizer, kind: str, lark: str) -> str:
    source = as_source(without_special_tokens(lark) if kind == "grammar" or SET_ITEM in lark else lark)
    try:
        check_compiles(tokenizer, source)
    except ValueError as error:
        return str(error)
    return ""


def _source(tokenizer: LLTokenizer, kind: str, text: str, compact: bool, whitespace: str | None) -> str:
    lark = translate(kind, text, compact, whitespace)
    if (fault := _fault(tokenizer, kind, lark)).startswith("panic"):
        lark = with_unmerged_unions(lark)
        fault = _fault(tokenizer, kind, lark)
    if fault:
        raise GrammarError(fault)
    return as_source(lark)


def _verdict(tokenizer: LLTokenizer, line: bytes) -> dict[str, object]:
    try:
        return {"source": _source(tokenizer, *json.loads(line))}
    except GrammarError as error:
        return {"refusal": str(error)[:500]}
    except RecursionError:
        return {"refusal": "it is nested too deeply"}
    except MemoryError:
        return {"refusal": _TOO_LARGE}
    except Exception as error:  # This is logged, so it leaves out the message, which could quote the grammar.
        return {"bug": f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__, -5))}"}


def _resident_bytes() -> int:
    """Returns 0 on a system that does not say. getrusage is no use, since its peak is inherited from the parent."""
    with suppress(FileNotFoundError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def serve() -> None:
    """The child's main loop. It answers each line of JSON with one line, unless it dies, until its input ends."""
    import resource

    os.nice(_NICENESS)
    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MAX_MEMORY_BYTES):
        with suppress(ValueError):  # It is lower already, or this system has no such limit.
            resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    sys.setrecursionlimit(_MAX_PYTHON_FRAMES)
    threading.stack_size(_STACK_BYTES)
    tokenizer = LLTokenizer("byte")
    thread = ThreadPoolExecutor(1)
    gc.freeze()
    gc.disable()  # Garbage collection would take a third of the time for a large grammar.
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, min(1 + len(line) / _CHARACTERS_PER_CPU_SECOND, MAX_CPU_SECONDS))
        verdict = thread.submit(_verdict, tokenizer, line).result()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict | {"resident": _resident_bytes()}), flush=True)
        forget_patterns()
        gc.collect()


def _take_process() -> "subprocess.Popen[bytes]":
    with suppress(Empty):
        while (process := _idle.get_nowait()).poll() is not None:
            _end_process(process)
        return process
    return subprocess.Popen(
        [sys.executable, "-I", "-c", _MAIN, Path(__file__).parents[2], *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # It could quote the grammar.
        # A new process group keeps Ctrl-C from the child. A new session would too, but Linux would then give it a full
        # share of the CPU, whatever its niceness.
        process_group=0,
    )


def _end_process(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


@atexit.register
def _end_idle() -> None:
    while not _idle.empty():
        _end_process(_idle.get())


def _run_trial(process: "subprocess.Popen[bytes]", structure: "Structure") -> dict[str, Any]:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.write(json.dumps(structure).encode() + b"\n")
        process.stdin.flush()
    if (line := process.stdout.readline()).endswith(b"\n"):
        return dict(json.loads(line))
    status = process.wait()
    for name, cause in _CAUSES_OF_DEATH.items():
        if status == -getattr(signal, name):
            return {"refusal": cause}
    raise RuntimeError(f"the process that tries grammars exited with status {status}")


def try_structure(structure: "Structure") -> str:
    """Returns llguidance's source for a structure, or refuses one that does not compile within the limits."""
    from jax_engine.core.checks import InvalidRequestError
    from jax_engine.core.posix import require_posix

    require_posix("structured output")
    process = _take_process()
    try:
        verdict = _run_trial(process, structure)
    except BaseException:
        _end_process(process)
        raise
    if process.returncode is not None or verdict["resident"] > _IDLE_MEMORY_BYTES:
        _end_process(process)
    else:
        try:
            _idle.put_nowait(process)
        except Full:
            _end_process(process)
    if "bug" in verdict:
        raise RuntimeError(f"translating a grammar raised {verdict['bug']}")
    if "refusal" in verdict:
        field = f"structured_outputs.{structure.kind}"
        raise InvalidRequestError(field, f"{field} is refused: {verdict['refusal']}")
    return str(verdict["source"])
