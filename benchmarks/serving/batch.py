"""Measures the rate of `jax-engine batch` against `LLM.generate`'s, or its peak memory as the input grows.

    python -m benchmarks.serving.batch rate MODEL
    python -m benchmarks.serving.batch memory MODEL --lines 10000 100000

For the rate, the two take turns to go first on one compiled engine, and must give the same answers. No round begins
after --seconds. The command's time covers everything but loading the model. Some of that is a fixed cost, so a job
of a few seconds understates its rate. For the memory, each size runs in a new process, and a small model is enough.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.serving.process import MAIN
from jax_engine import LLM, SamplingParams
from jax_engine.cli.main import run


def make_line(index, longest):
    prompt = f"{index}. Write a story about the number {index * 7919}, which"
    return {"prompt": prompt, "seed": index, "max_tokens": longest - index * 7 % (longest // 2), "ignore_eos": True}


def command(model, folder, lines):
    """Writes the input, removes any earlier output, and returns the command's arguments."""
    with (folder / "in.jsonl").open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    (folder / "out.jsonl").unlink(missing_ok=True)
    return ["batch", model, "-i", str(folder / "in.jsonl"), "-o", str(folder / "out.jsonl")]


def timed(llm, call):
    llm.reset_prefix_cache()
    gc.collect()  # Otherwise one side might pay for the other's garbage.
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def compare(llm, folder, lines, batch_first):
    """Returns the seconds that `generate` takes, and those that the command takes."""
    params = [SamplingParams(**{name: value for name, value in line.items() if name != "prompt"}) for line in lines]
    instance = llm._instance
    # Naming the model by its folder keeps a request to the Hub out of the timing.
    batch = partial(run, command(str(instance.tokenizer_folder.path), folder, lines))
    generate = partial(llm.generate, [line["prompt"] for line in lines], params, use_tqdm=False)
    with patch("jax_engine.serve.batch.job.ModelInstance", lambda _: instance), patch.object(instance, "close"):
        measured = {call: timed(llm, call) for call in ((batch, generate) if batch_first else (generate, batch))}
    results, generate_seconds = measured[generate]
    status, batch_seconds = measured[batch]
    assert status == 0
    rows = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    texts = [row["response"]["body"]["choices"][0]["text"] for row in rows]
    if llm.config.kernel_backend == "cpu":  # Elsewhere, a step's size may change the rounding.
        assert texts == [result.outputs[0].text for result in results]
    return generate_seconds, batch_seconds


def rate(arguments, folder):
    lines = [make_line(index, arguments.max_tokens) for index in range(arguments.lines)]
    llm = LLM(arguments.model, max_num_seqs=arguments.max_num_seqs, max_model_len=512, generation_config="vllm")
    llm._instance.warm_up()
    compare(llm, folder, lines[: arguments.max_num_seqs], batch_first=False)  # A first round warms up.
    tokens = sum(line["max_tokens"] for line in lines)
    ratios = []
    deadline = time.monotonic() + arguments.seconds
    while len(ratios) < 2 or time.monotonic() < deadline:
        generate_seconds, batch_seconds = compare(llm, folder, lines, batch_first=len(ratios) % 2)
        ratios.append(generate_seconds / batch_seconds)
        print(
            f"generate {tokens / generate_seconds:.1f} tokens/s, batch {tokens / batch_seconds:.1f} tokens/s",
            flush=True,
        )
    print(f"batch reaches {median(ratios):.1%} of generate's rate ({min(ratios):.1%} to {max(ratios):.1%})")


def memory(arguments, folder):
    """The first job fills the compilation cache. The pool is small, so that even the shortest job touches all of it."""
    for index, count in enumerate([1000, *arguments.lines]):
        lines = ({"prompt": f"{at} is a number", "max_tokens": 1} for at in range(count))
        words = command(arguments.model, folder, lines)
        sizes = ["--max-model-len", "512", "--kv-cache-tokens", "16384"]
        process = os.posix_spawn(sys.executable, [sys.executable, "-c", MAIN, *words, *sizes], os.environ)
        _, status, usage = os.wait4(process, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), words)
        if index:
            print(f"{count} lines: {usage.ru_maxrss / 1024:.1f} MiB at the peak", flush=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
measures = parser.add_subparsers(required=True)
for measure in rate, memory:
    subparser = measures.add_parser(measure.__name__)
    subparser.add_argument("model")
    subparser.set_defaults(measure=measure)
measures.choices["memory"].add_argument("--lines", type=int, nargs="+", default=[10_000, 100_000])
for flag, default in {"--lines": 160, "--max-tokens": 16, "--max-num-seqs": 32, "--seconds": 45}.items():
    measures.choices["rate"].add_argument(flag, type=int, default=default)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    arguments.measure(arguments, Path(folder))
