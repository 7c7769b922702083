"""Answer each line of a JSONL file. Run again, it finishes a job that was stopped."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from jax_engine.api.instance import on_first_host
from jax_engine.cli.flags import add_engine_settings, add_sampling, add_settings, engine_config, given
from jax_engine.cli.terminal import one_line
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.serve.config import ServerConfig

if TYPE_CHECKING:
    from jax_engine.serve.batch.job import Summary

_SERVER_SETTINGS = (
    "served_model_name",
    "chat_template",
    "enable_auto_tool_choice",
    "tool_call_parser",
    "reasoning_parser",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input-file",
        required=True,
        help='OpenAI batch lines, {"prompt": ...} or {"messages": ...}; - is standard input',
    )
    parser.add_argument("-o", "--output-file", required=True, help="a row for each line; - is standard output")
    unset = "512 for a simple prompt, 16 for /v1/completions, no limit for messages"
    add_sampling(parser, max_tokens=None, unset=unset, temperature=1)
    add_settings(parser, ServerConfig, "as for the server", only=_SERVER_SETTINGS)
    add_engine_settings(parser)


def _report(summary: "Summary") -> list[str]:
    lines, errors, earlier, tokens = summary.lines, summary.errors, summary.earlier, summary.tokens
    said = [f"Lines: {lines - errors} answered, {errors} failed" + f" ({earlier} done earlier)" * bool(earlier)]
    if summary.seconds:
        said.append(
            f"This run: {lines - earlier} lines, {tokens['prompt_tokens']} prompt tokens and "
            f"{tokens['completion_tokens']} new tokens in {summary.seconds:.2f} s "
            f"({tokens['completion_tokens'] / summary.seconds:.1f} new tokens/s)"
        )
    if summary.cut_short:
        said.append(f"Answers of this run cut short by max_tokens or the context: {summary.cut_short}")
    if summary.first_error:
        said.append(f"The first failure: {one_line(summary.first_error)}")
    return said


def run(arguments: argparse.Namespace) -> None:
    from jax_engine.serve.batch.job import run_job  # The other commands need not wait for pydantic to import.

    flags = given(arguments, SamplingParams)
    # --seed is the engine's setting. As a default it would give equal lines equal samples.
    defaults = {name: value for name, value in flags.items() if name != "seed" and value is not None}
    input = "/dev/stdin" if arguments.input_file == "-" else os.path.expanduser(arguments.input_file)
    output = "/dev/stdout" if arguments.output_file == "-" else os.path.expanduser(arguments.output_file)
    engine, server = engine_config(arguments), ServerConfig(**given(arguments, ServerConfig))
    with on_first_host(engine):
        summary = run_job(input, output, engine, server, defaults)
    print(*_report(summary), sep="\n", file=sys.stderr)
    if summary.errors == summary.lines:
        raise ValueError("every line failed")
