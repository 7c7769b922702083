"""`jax-engine batch`: its rate beside `LLM.generate`'s on the same prompts, or its peak memory as the input grows.

    python benchmarks/batch.py rate MODEL
    python benchmarks/batch.py memory MODEL --lines 10000 100000

For the rate, the two take turns on one compiled engine, and must give the same answers. The command's time is all of
its own work but loading the model. For the memory, each size is a process of its own; a small model will do.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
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


def rate(arguments, folder):
    lines = [line(index, arguments.max_tokens) for index in range(arguments.lines)]
    params = [SamplingParams(**{name: value for name, value in each.items() if name != "prompt"}) for each in lines]
    llm = LLM(arguments.model, max_num_seqs=arguments.max_num_seqs, max_model_len=512, generation_config="vllm")
    instance, tokens, ratios = llm._instance, sum(each.max_tokens for each in params), []
    instance.warm_up()
    for _ in range(arguments.repeats):
        words = command(str(instance.tokenizer_path), folder, lines)  # A name would add a call to the Hub.
        llm.reset_prefix_cache()
        start = time.perf_counter()
        results = llm.generate([each["prompt"] for each in lines], params, use_tqdm=False)
        middle = time.perf_counter()
        llm.reset_prefix_cache()
        with patch("jax_engine.serve.batch.job.Instance", lambda _: instance), patch.object(instance, "close"):
            resumed = time.perf_counter()  # The patch has imported the command's modules.
            assert run(words) == 0
            ours, theirs = time.perf_counter() - resumed, middle - start
        rows = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
        texts = [row["response"]["body"]["choices"][0]["text"] for row in rows]
        if llm.config.kernel_backend == "cpu":  # Elsewhere, a step's size may change the rounding.
            assert texts == [result.outputs[0].text for result in results]
        ratios.append(theirs / ours)
        print(f"generate {tokens / theirs:.1f} tokens/s, batch {tokens / ours:.1f} tokens/s", flush=True)
    print(f"batch reaches {median(ratios):.1%} of generate's rate")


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
for flag, default in {"--lines": 160, "--max-tokens": 16, "--max-num-seqs": 32, "--repeats": 3}.items():
    measures.choices["rate"].add_argument(flag, type=int, default=default)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    arguments.measure(arguments, Path(folder))
