"""Answer each line of a JSONL file. Run it again to finish a job that was stopped."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from jax_engine.api.instance import on_first_host
from jax_engine.cli.flags import add_sampling, add_server_settings, engine_config, passed_flags
from jax_engine.cli.parser import CommandParser
from jax_engine.cli.terminal import one_line
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.serve.config import ServerConfig

if TYPE_CHECKING:
    from jax_engine.serve.batch.job import Summary

_SERVER_SETTINGS = (
    "served_model_name",
    "chat_template",
    "default_chat_template_kwargs",
    "enable_auto_tool_choice",
    "tool_call_parser",
    "reasoning_parser",
)


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "-i",
        "--input-file",
        required=True,
        help='OpenAI batch lines, {"prompt": ...} or {"messages": ...}; - is standard input',
    )
    parser.add_argument("-o", "--output-file", required=True, help="a row for each line; - is standard output")
    unset = "512 for a simple prompt, 16 for /v1/completions, no limit for messages"
    add_sampling(parser, max_tokens=None, unset=unset, temperature=1)
    add_server_settings(parser, "as for the server", only=_SERVER_SETTINGS)


def _report(summary: "Summary") -> list[str]:
    tokens = summary.tokens
    earlier = f" ({summary.earlier} done earlier)" if summary.earlier else ""
    report = [f"Lines: {summary.lines - summary.errors} answered, {summary.errors} failed{earlier}"]
    if summary.seconds:
        report.append(
            f"This run: {summary.lines - summary.earlier} lines, {tokens['prompt_tokens']} prompt tokens and "
            f"{tokens['completion_tokens']} new tokens in {summary.seconds:.2f} s "
            f"({tokens['completion_tokens'] / summary.seconds:.1f} new tokens/s)"
        )
    if summary.cut_short:
        report.append(f"Answers of this run cut short by max_tokens or the context: {summary.cut_short}")
    if summary.first_error:
        report.append(f"The first failure: {one_line(summary.first_error)}")
    return report


def run(arguments: argparse.Namespace) -> None:
    from jax_engine.serve.batch.job import run_job  # The other commands need not wait for pydantic to import.

    flags = passed_flags(arguments, SamplingParams)
    # --seed is the engine's seed. As every line's default, it would give identical lines identical samples.
    defaults = {name: value for name, value in flags.items() if name != "seed" and value is not None}
    input_path = "/dev/stdin" if arguments.input_file == "-" else os.path.expanduser(arguments.input_file)
    output_path = "/dev/stdout" if arguments.output_file == "-" else os.path.expanduser(arguments.output_file)
    engine = engine_config(arguments)
    server = ServerConfig(**passed_flags(arguments, ServerConfig))
    with on_first_host(engine):
        summary = run_job(input_path, output_path, engine, server, defaults)
    print(*_report(summary), sep="\n", file=sys.stderr)
    if summary.errors == summary.lines:
        raise ValueError("every line failed")
