"""Answer each row of a table, or each line of a file of requests. Run it again to finish a stopped job."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from jax_engine.api.instance import on_first_host
from jax_engine.cli.flags import add_sampling, add_server_settings, add_settings, engine_config, passed_flags
from jax_engine.cli.parser import CommandParser
from jax_engine.cli.terminal import one_line
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.serve.batch.tables.options import FileOptions, RowOptions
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
        help='a table, or JSONL of OpenAI batch lines, {"prompt": ...} or {"messages": ...}; - is standard input',
    )
    parser.add_argument("-o", "--output-file", required=True, help="a row for each row or line; - is standard output")
    add_settings(parser, FileOptions, "files")
    add_settings(parser, RowOptions, "what is asked about each row")
    unset = "512 for a simple prompt, 16 for /v1/completions, no limit for messages"
    add_sampling(parser, max_tokens=None, unset=unset, temperature=1)
    add_server_settings(parser, "as for the server", only=_SERVER_SETTINGS)


def _report(summary: "Summary") -> list[str]:
    prompt = summary.tokens["prompt_tokens"]
    new = summary.tokens["completion_tokens"]
    earlier = f" ({summary.earlier} done earlier)" if summary.earlier else ""
    report = [f"{summary.unit.title()}s: {summary.total - summary.errors} answered, {summary.errors} failed{earlier}"]
    if summary.seconds:
        kind, count = ("new", new) if new else ("prompt", prompt)  # Embeddings and scores have no new tokens.
        report.append(
            f"This run: {summary.total - summary.earlier} {summary.unit}s, {prompt} prompt tokens "
            f"and {new} new tokens in {summary.seconds:.2f} s ({count / summary.seconds:.1f} {kind} tokens/s)"
        )
    if summary.cut_short:
        report.append(f"Answers of this run cut short by max_tokens or the context: {summary.cut_short}")
    if summary.first_error:
        report.append(f"The first failure: {one_line(summary.first_error)}")
    return report


def run(arguments: argparse.Namespace) -> None:
    # The other commands need not wait for pydantic to import.
    from jax_engine.serve.batch.line_job import run_line_job
    from jax_engine.serve.batch.tables.job import run_table_job

    flags = passed_flags(arguments, SamplingParams)
    # --seed is the engine's seed. As every line's default, it would give identical lines identical samples.
    excluded = ("seed", *RowOptions.names())
    defaults = {name: value for name, value in flags.items() if name not in excluded and value is not None}
    input_path = "/dev/stdin" if arguments.input_file == "-" else os.path.expanduser(arguments.input_file)
    output_path = "/dev/stdout" if arguments.output_file == "-" else os.path.expanduser(arguments.output_file)
    files = FileOptions(**passed_flags(arguments, FileOptions))
    options = RowOptions(**passed_flags(arguments, RowOptions))
    is_table = options.needs_table or files.formats(input_path, output_path) != ("jsonl", "jsonl")
    if options.adapter:
        arguments.lora_modules = options.with_adapter(getattr(arguments, "lora_modules", None))
    engine = engine_config(arguments)
    server = ServerConfig(**passed_flags(arguments, ServerConfig))
    with on_first_host(engine):
        if is_table:
            summary = run_table_job(input_path, output_path, files, options, engine, server, defaults)
        else:
            defaults |= options.line_defaults
            summary = run_line_job(input_path, output_path, files.encoding, engine, server, defaults)
    print(*_report(summary), sep="\n", file=sys.stderr)
    if summary.errors == summary.total:
        raise ValueError(f"every {summary.unit} failed")
