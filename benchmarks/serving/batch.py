"""`jax-engine batch`: its rate beside `LLM.generate`'s on the same prompts, or its peak memory as the input grows.

    python -m benchmarks.serving.batch rate MODEL
    python -m benchmarks.serving.batch memory MODEL --lines 10000 100000

For the rate, the two take turns to go first on one compiled engine, and must give the same answers. No round begins
after --seconds. The command's time is all of its own work but loading the model, and some of that is fixed, so a job
of under a few seconds understates its rate. For the memory, each size is a process of its own; a small model will do.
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

from jax_engine import LLM, SamplingParams
from jax_engine.cli.main import run

MAIN = "import sys; from jax_engine.cli.main import main; sys.exit(main())"


def line(index, longest):
    prompt = f"{index}. Write a story about the number {index * 7919}, which"
    return {"prompt": prompt, "seed": index, "max_tokens": longest - index * 7 % (longest // 2), "ignore_eos": True}


def command(model, folder, lines):
    """The words for a fresh job."""
    with (folder / "in.jsonl").open("w") as file:
        file.writelines(json.dumps(each) + "\n" for each in lines)
    (folder / "out.jsonl").unlink(missing_ok=True)
    return ["batch", model, "-i", str(folder / "in.jsonl"), "-o", str(folder / "out.jsonl")]


def timed(llm, call):
    llm.reset_prefix_cache()
    gc.collect()  # Or either side might pay for the other's garbage.
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def compare(llm, folder, lines, batch_first):
    """The seconds of `generate` and of the command."""
    params = [SamplingParams(**{name: value for name, value in each.items() if name != "prompt"}) for each in lines]
    instance = llm._instance
    batch = partial(run, command(str(instance.tokenizer_path), folder, lines))  # A name would add a call to the Hub.
    generate = partial(llm.generate, [each["prompt"] for each in lines], params, use_tqdm=False)
    with patch("jax_engine.serve.batch.job.ModelInstance", lambda _: instance), patch.object(instance, "close"):
        measured = {call: timed(llm, call) for call in ((batch, generate) if batch_first else (generate, batch))}
    (results, theirs), (status, ours) = measured[generate], measured[batch]
    assert status == 0
    rows = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    texts = [row["response"]["body"]["choices"][0]["text"] for row in rows]
    if llm.config.kernel_backend == "cpu":  # Elsewhere, a step's size may change the rounding.
        assert texts == [result.outputs[0].text for result in results]
    return theirs, ours


def rate(arguments, folder):
    lines = [line(index, arguments.max_tokens) for index in range(arguments.lines)]
    llm = LLM(arguments.model, max_num_seqs=arguments.max_num_seqs, max_model_len=512, generation_config="vllm")
    llm._instance.warm_up()
    compare(llm, folder, lines[: arguments.max_num_seqs], batch_first=False)  # for the costs of a first call
    tokens, ratios, deadline = sum(each["max_tokens"] for each in lines), [], time.monotonic() + arguments.seconds
    while len(ratios) < 2 or time.monotonic() < deadline:
        theirs, ours = compare(llm, folder, lines, batch_first=len(ratios) % 2)
        ratios.append(theirs / ours)
        print(f"generate {tokens / theirs:.1f} tokens/s, batch {tokens / ours:.1f} tokens/s", flush=True)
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
    each = measures.add_parser(measure.__name__)
    each.add_argument("model")
    each.set_defaults(measure=measure)
measures.choices["memory"].add_argument("--lines", type=int, nargs="+", default=[10_000, 100_000])
for flag, default in {"--lines": 160, "--max-tokens": 16, "--max-num-seqs": 32, "--seconds": 45}.items():
    measures.choices["rate"].add_argument(flag, type=int, default=default)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    arguments.measure(arguments, Path(folder))
