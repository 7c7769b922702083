"""The `jax-engine` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from jax_engine.cli import bench, generate, serve
from jax_engine.core.engine import EngineStoppedError

_COMMANDS = {"generate": generate, "serve": serve, "bench": bench}


def _with_dashes(words: Sequence[str]) -> list[str]:
    """--max_model_len is --max-model-len. What follows a bare -- is never a flag."""
    end = words.index("--") if "--" in words else len(words)
    parts = (word.partition("=") for word in words[:end])
    return [
        (name.replace("_", "-") if name.startswith("--") and " " not in name else name) + equals + value
        for name, equals, value in parts
    ] + list(words[end:])


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="jax-engine", description="An LLM inference engine compiled by JAX.")
    parser.add_argument("--version", action="version", version=version("jax-engine"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser.parse_args(_with_dashes(words))


def main() -> int:
    arguments = parse(sys.argv[1:])
    try:
        arguments.run(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again on exit.
        return 141
    except (ValueError, OSError, EngineStoppedError) as error:
        print("jax-engine: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return 0
