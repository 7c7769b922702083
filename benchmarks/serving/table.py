"""Measures `jax-engine batch` on a large table: its rate against `LLM.generate`'s, and its memory against a tenth's.

    python -m benchmarks.serving.table
    python -m benchmarks.serving.table --layers 30 --rows 2000

By default the model is SmolLM2-135M cut to one layer, with random weights, and each answer is one token. So the rows
take minutes on two cores, and the host's share of the time is far larger than in a real job. Each run has a process of
its own. Its time covers everything but loading and compiling the model, and both sides must give the same answers.
"""

import argparse
import csv
import gc
import hashlib
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

TEMPLATE = "{product} {id}: {review}"


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the calling thread, which reads, tokenises and writes while the engine's runs the model
    peak_mebibytes: float
    answers: str  # their digest


def rows(count):
    for index in range(count):
        review = ("good", "too small", "fine, thanks")[index % 3]
        yield {"id": str(index), "product": ("Lamp", "Kettle")[index % 2], "review": review, "notes": "unused " * 20}


def write_input(arguments, folder, count):
    with (folder / "in.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, next(rows(1)))
        writer.writeheader()
        writer.writerows(rows(count))
    if arguments.format == "parquet":
        import pyarrow.csv
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.csv.read_csv(folder / "in.csv"), folder / "in.parquet")


def read_texts(path):
    if path.suffix == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.read_table(path)["generated_text"].to_pylist()
    with path.open(newline="", encoding="utf-8") as file:
        return [row["generated_text"] for row in csv.DictReader(file)]


def open_llm(arguments, folder):
    from jax_engine import LLM

    gc.set_threshold(50_000)  # The command sets this, so both sides have it.
    sizes = {"max_model_len": 128, "kv_cache_tokens": 16384, "hf_overrides": {"num_hidden_layers": arguments.layers}}
    llm = LLM(arguments.model, load_format="dummy", compilation_cache_dir=str(folder / "compiled"), **sizes)
    llm._instance.warm_up()
    return llm


def measure(call, texts_of):
    start = time.perf_counter()
    cpu_start = time.thread_time()
    result = call()
    seconds = time.perf_counter() - start
    cpu_seconds = time.thread_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    texts = [text.lstrip("'") for text in texts_of(result)]  # A CSV has an apostrophe before a formula.
    return Run(seconds, cpu_seconds, peak, hashlib.sha256(json.dumps(texts).encode()).hexdigest())


def run_generate(arguments, folder, count):
    from jax_engine import SamplingParams

    llm = open_llm(arguments, folder)
    prompts = [TEMPLATE.format_map(row) for row in rows(count)]
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    return measure(
        lambda: llm.generate(prompts, params, use_tqdm=False),
        lambda results: [result.outputs[0].text for result in results],
    )


def run_batch(arguments, folder, count):
    import jax_engine.serve.batch.tables.job  # noqa: F401  The command imports it late, but that is part of starting.
    from jax_engine.cli.main import run

    llm = open_llm(arguments, folder)
    instance = llm._instance
    output = folder / f"{count}.{arguments.format}"
    # Naming the model by its folder keeps a request to the Hub out of the timing.
    words = ["batch", instance.tokenizer_folder.path, "--load-format", "dummy", "--temperature", 0]
    words += ["-i", folder / f"in.{arguments.format}", "-o", output, "--max-tokens", arguments.max_tokens]
    words += ["--prompt-template", TEMPLATE, "--raw"]
    with patch("jax_engine.serve.batch.job.ModelInstance", lambda _: instance), patch.object(instance, "close"):
        return measure(lambda: run(list(map(str, words))), lambda _: read_texts(output))


def compare(arguments, folder):
    def in_new_process(function, count):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, arguments, folder, count).result()

    in_new_process(run_generate, 1)  # It fills the compilation cache.
    runs = []
    count = arguments.rows
    for function, size in (run_batch, count // 10), (run_batch, count), (run_generate, count):
        in_new_process(write_input, size)
        runs.append(run := in_new_process(function, size))
        print(
            f"{function.__name__.removeprefix('run_')}, {size} rows: {size / run.seconds:.1f} rows/s, "
            f"{1e6 * run.cpu_seconds / size:.0f} µs of the caller's CPU time a row, "
            f"{run.peak_mebibytes:.1f} MiB at the peak",
            flush=True,
        )
    small, large, generate = runs
    print(f"batch reaches {generate.seconds / large.seconds:.1%} of generate's rate")
    print(f"Ten times the rows take {large.peak_mebibytes / small.peak_mebibytes:.1%} of the memory")
    assert large.answers == generate.answers, "the answers differ"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    for flag, default in {"--rows": 100_000, "--layers": 1, "--max-tokens": 1}.items():
        parser.add_argument(flag, type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))
