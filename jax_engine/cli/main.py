"""The `jax-engine` command."""

import argparse
import difflib
import gc
import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from jax_engine import __version__
from jax_engine.cli import batch, bench, bench_serve, chat, convert, generate, perplexity, serve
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leaves out the usage, which runs to thirty lines and would bury the message."""
        self.exit(2, f"jax-engine: error: {' '.join(message.splitlines())}; see `{self.prog} --help`\n")


def _with_dashes(words: Sequence[str]) -> list[str]:
    """Rewrites flags such as --max_model_len with dashes. What follows a bare -- is never a flag."""
    end = words.index("--") if "--" in words else len(words)
    rewritten = []
    for word in words[:end]:
        name, equals, value = word.partition("=")
        if name.startswith("--") and " " not in name:
            name = name.replace("_", "-")
        rewritten.append(name + equals + value)
    return [*rewritten, *words[end:]]


def _refuse(command: argparse.ArgumentParser, extras: Sequence[str]) -> NoReturn:
    """Names an unknown flag but never its value, which may be a secret."""
    flag = next((word.partition("=")[0] for word in extras if word.startswith("-")), None)
    if flag is None:
        command.error(f"{extras[0]!r} is one argument too many (text with spaces needs quotes)")
    known = [name.lstrip("-") for name in re.findall(r"--[\w-]+", command.format_usage())]
    close = difflib.get_close_matches(flag.lstrip("-"), known, n=1)
    command.error(f"{flag} is not supported" + (f" (the nearest flag is --{close[0]})" if close else ""))


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="jax-engine", description="An LLM inference engine compiled by JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    # argparse cannot offer both a model and a subcommand after `bench`, so "bench serve" is passed as one word.
    if (first_two := " ".join(words[:2])) in _COMMANDS:
        words = [first_two, *words[2:]]
    arguments, extras = parser.parse_known_args(_with_dashes(words))
    if extras:
        _refuse(commands.choices[arguments.command], extras)
    return arguments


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
