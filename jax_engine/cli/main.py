"""The `jax-engine` command."""

import argparse
import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from jax_engine import __version__
from jax_engine.cli import batch, bench, bench_serve, chat, convert, generate, perplexity, serve
from jax_engine.cli.parser import CommandParser, Parser
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.posix import require_posix

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "batch": batch,
    "convert": convert,
    "bench": bench,
    "bench serve": bench_serve,
    "perplexity": perplexity,
}
_POSIX_COMMANDS = ("serve", "batch", "convert")  # These need POSIX signals or file locks.


def _without_command(words: Sequence[str]) -> NoReturn:
    """Shows the version, the list of commands, or an error."""
    parser = Parser(prog="jax-engine", description="An LLM inference engine compiled by JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        commands.add_parser(name, help=module.__doc__)
    parser.parse_known_args(words)
    parser.error("the command must come before its flags")


def parse(words: Sequence[str]) -> argparse.Namespace:
    length = 2 if " ".join(words[:2]) in _COMMANDS else 1
    if (name := " ".join(words[:length])) not in _COMMANDS:
        _without_command(words)
    module = _COMMANDS[name]
    parser = CommandParser(name, module.__doc__)
    module.add_arguments(parser)
    parser.set_defaults(command=name, run=module.run)
    return parser.parse(words[length:])


def run(words: Sequence[str]) -> int:
    """Returns the exit status."""
    arguments = parse(words)
    try:
        if arguments.command in _POSIX_COMMANDS:
            require_posix(f"jax-engine {arguments.command}")
        arguments.run(arguments)
    except BrokenPipeError:
        return 141  # what a shell reports for SIGPIPE
    except (ValueError, OSError, EngineStoppedError) as error:  # a mistake in a flag, a file or a model's folder
        print("jax-engine: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        print("jax-engine: internal error; please report it with the traceback above", file=sys.stderr)
        return 1
    return 0


def main() -> int:
    # Let Ctrl-C kill the process. A KeyboardInterrupt would wait for a compilation to end, and is lost if it lands in
    # JAX's garbage-collection hook.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write characters that the terminal's encoding lacks.
    # By default JAX uses three quarters of a GPU's memory, to leave room for other libraries. This process has none.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would log, at length, the errors that we report.
    # By default, Python would walk all of JAX's objects several times while starting, and now and then while serving.
    gc.set_threshold(50_000)
    status = run(sys.argv[1:])
    if status:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would retry a failed write on exit, and report it again.
    return status
