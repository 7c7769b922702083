"""Measure a running server's throughput and latency under a stream of requests."""

import argparse
import asyncio
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from jax_engine.cli import workload
from jax_engine.cli.flags import add_api_key
from jax_engine.core import checks

if TYPE_CHECKING:
    from jax_engine.cli.client import Client

_CHAT = "/v1/chat/completions"
_LATENCIES = {"ttft": "to first token", "itl": "between chunks", "tpot": "per output token", "e2el": "whole request"}
_CAUSES_SHOWN = 10


@dataclass
class Outcome:
    """The timings and token counts of one request."""

    start: float
    end: float = 0
    arrivals: list[float] = field(default_factory=list)  # the times of the events that held tokens
    input_tokens: int = 0
    output_tokens: int = 0
    failure: str | None = None


def _percentiles(text: str) -> list[float]:
    return [checks.number("a percentile", float(part), 0, 100) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    server = parser.add_argument_group("server")
    server.add_argument("--host", default="127.0.0.1", help="its address [127.0.0.1]")
    server.add_argument("--port", type=int, default=8000, help="its port [8000]")
    server.add_argument("--base-url", help="its URL, in place of those two")
    server.add_argument("--model", "--served-model-name", help="the model to ask for [the first that it lists]")
    server.add_argument("--endpoint", choices=["/v1/completions", _CHAT], help="the route [/v1/completions]")
    server.add_argument("--backend", choices=["openai", "vllm", "openai-chat"], help="openai-chat is the chat route")
    add_api_key(server)
    workload.add_arguments(parser)
    report = parser.add_argument_group("report")
    report.add_argument("--metric-percentiles", type=_percentiles, default="90,99", help="beside the median [90,99]")
    report.add_argument("--json", action="store_true", help="print one JSON object")


async def send(client: "Client", route: str, body: dict[str, Any]) -> Outcome:
    outcome = Outcome(time.perf_counter())
    usage = None
    try:
        async for event in client.stream(route, body):
            if event.has_tokens:
                outcome.arrivals.append(time.perf_counter())
            usage = event.usage or usage
        if usage is None:
            raise ValueError("the server did not count the tokens, though stream_options.include_usage asked it to")
        outcome.input_tokens, outcome.output_tokens = usage
    except ValueError as error:
        outcome.failure = str(error)
    outcome.end = time.perf_counter()
    return outcome


async def _measure(arguments: argparse.Namespace, work: workload.Workload) -> list[Outcome]:
    from jax_engine.cli.client import connect

    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    chat = arguments.endpoint == _CHAT if arguments.endpoint else arguments.backend == "openai-chat"
    open_requests = asyncio.Semaphore(work.max_concurrency)
    outcomes = []

    async def send_prompt(prompt: str) -> None:
        fields = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        outcomes.append(await send(client, "/chat/completions" if chat else "/completions", options | fields))
        open_requests.release()
        progress.update()

    async with connect(arguments.base_url or f"http://{host}:{arguments.port}", arguments.api_key) as client:
        model = arguments.model or await client.first_model()
        options = {"model": model, "stream_options": {"include_usage": True}, **work.options}
        with tqdm(total=len(work.prompts), unit="request", leave=False, disable=None) as progress:
            async with asyncio.TaskGroup() as group:
                start = time.perf_counter()
                for prompt, due in zip(work.prompts, work.seconds_due, strict=True):
                    # Times are counted from the start, so delays do not add up.
                    await asyncio.sleep(start + due - time.perf_counter())
                    await open_requests.acquire()
                    group.create_task(send_prompt(prompt))
    return outcomes


def figures(outcomes: Sequence[Outcome], percentiles: Sequence[float]) -> dict[str, Any]:
    """Returns the statistics under the keys of `vllm bench serve`. A failed request adds only to the duration."""
    completed = [outcome for outcome in outcomes if outcome.failure is None]
    duration = max(outcome.end for outcome in outcomes) - min(outcome.start for outcome in outcomes)
    inputs = sum(outcome.input_tokens for outcome in completed)
    outputs = sum(outcome.output_tokens for outcome in completed)
    result: dict[str, Any] = {
        "completed": len(completed),
        "failed": len(outcomes) - len(completed),
        "duration": duration,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(completed) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
    first_arrivals = [(outcome, (outcome.arrivals or [outcome.end])[0]) for outcome in completed]
    seconds = {
        "ttft": [first - outcome.start for outcome, first in first_arrivals],
        "itl": [later - earlier for outcome in completed for earlier, later in pairwise(outcome.arrivals)],
        "tpot": [
            (outcome.end - first) / (outcome.output_tokens - 1)
            for outcome, first in first_arrivals
            if outcome.output_tokens > 1
        ],
        "e2el": [outcome.end - outcome.start for outcome in completed],
    }
    for name, values in seconds.items():
        found = [np.mean(values), *np.percentile(values, [50, *percentiles])] if values else []
        for index, statistic in enumerate(_statistics(percentiles)):
            result[f"{statistic}_{name}_ms"] = 1000 * float(found[index]) if found else None
    failures = Counter(outcome.failure for outcome in outcomes if outcome.failure)
    return result | {"failures": dict(failures.most_common())}


def _statistics(percentiles: Sequence[float]) -> list[str]:
    return ["mean", "median", *(f"p{percentile:g}" for percentile in percentiles)]


def _print_table(result: dict[str, Any], statistics: Sequence[str]) -> None:
    print(
        "{completed} requests completed and {failed} failed in {duration:.2f} s, "
        "with {total_input_tokens} input and {total_output_tokens} output tokens\n"
        "{request_throughput:.2f} requests/s, {output_throughput:.1f} output tokens/s, "
        "{total_token_throughput:.1f} total tokens/s\n".format_map(result)
    )
    print(f"{'milliseconds':16}", *(f"{statistic:>10}" for statistic in statistics))
    for name, label in _LATENCIES.items():
        values = (result[f"{statistic}_{name}_ms"] for statistic in statistics)
        print(f"{label:16}", *(f"{'-':>10}" if value is None else f"{value:10.1f}" for value in values))
    causes = list(result["failures"].items())
    for cause, count in causes[:_CAUSES_SHOWN]:
        print(f"{count} failed: {cause}")
    if others := sum(count for _, count in causes[_CAUSES_SHOWN:]):
        print(f"{others} failed for other causes, which --json lists")


def run(arguments: argparse.Namespace) -> None:
    checks.integer("--port", arguments.port, 1, 65535)
    outcomes = asyncio.run(_measure(arguments, workload.make(arguments)))
    result = figures(outcomes, arguments.metric_percentiles)
    if arguments.json:
        print(json.dumps(result))
    else:
        _print_table(result, _statistics(arguments.metric_percentiles))
    if not result["completed"]:
        raise ValueError(f"every request failed: {next(iter(result['failures']))}")
