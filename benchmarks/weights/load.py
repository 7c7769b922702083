"""Times opening a model, and compares the peak memory with the size of its loaded weights. Each start is a new process.

    python -m benchmarks.weights.load ibm-granite/granite-3.1-1b-a400m-instruct --quantization int4
    python -m benchmarks.weights.load granite-Q4_K_M.gguf

Imports are not timed, and the peak is given both with and without the memory that they take. A first start, which is
not counted, fills the system's page cache and the compilation cache.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.weights.saved import peak_gigabytes
from jax_engine.weights.folder import ModelFolder


def start(model, quantization, cache):
    import jax_engine.runner.start  # noqa: F401
    from jax_engine import LLM

    measured = {"imports": peak_gigabytes()}
    began = time.perf_counter()
    cpu_began = time.process_time()
    with LLM(model, quantization=quantization, max_model_len=256, max_num_seqs=1, compilation_cache_dir=cache) as llm:
        measured["seconds"] = time.perf_counter() - began
        measured["cpu"] = time.process_time() - cpu_began
        measured["peak"] = peak_gigabytes()
        measured["weights"] = sum(weight.nbytes for weight in llm._instance.runner.weights) / 1e9
    print(json.dumps(measured))


def in_new_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.weights.load", "--start", json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="without the compilation cache that the commands use")
    parser.add_argument("--start", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start:
        start(*arguments.start)
        return
    model = arguments.model
    # Opening the model by its name would add a request to the Hub to each timing.
    if not Path(model).exists() and ":" not in model:
        model = str(ModelFolder.open(model).weight_files()[0].parent)
    with tempfile.TemporaryDirectory() as cache:
        settings = (model, arguments.quantization, None if arguments.cold else cache)
        _, *runs = [in_new_process(*settings) for _ in range(1 + arguments.repeats)]
    run = {name: median(each[name] for each in runs) for name in runs[0]}
    print(f"{run['seconds']:.2f} s, and {run['cpu']:.2f} s of CPU time, for {run['weights']:.3f} GB of weights")
    for name, peak in (("peak", run["peak"]), ("peak less imports", run["peak"] - run["imports"])):
        print(f"{name}: {peak:.3f} GB, {peak / run['weights']:.2f} times the weights")


if __name__ == "__main__":
    main()
