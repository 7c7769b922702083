"""Times opening a saved int4 checkpoint, against quantising the model again. Each start is a new process.

Imports are not timed, since both ways need the same ones. The files are in the system's page cache.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from jax_engine.weights.folder import ModelFolder


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def start(model, quantization, cache, save_to):
    import jax_engine.runner.start  # noqa: F401
    from jax_engine import LLM

    began = time.perf_counter()
    with LLM(model, quantization=quantization, max_model_len=256, max_num_seqs=1, compilation_cache_dir=cache) as llm:
        measured = {"seconds": time.perf_counter() - began, "peak": peak_gigabytes()}
        if save_to:
            llm.save(save_to)
            measured |= {"saving": time.perf_counter() - began - measured["seconds"], "peak saving": peak_gigabytes()}
    print(json.dumps(measured))


def in_new_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.weights.saved", "--start", json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="without the compilation cache that the commands use")
    parser.add_argument("--start", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start:
        start(*arguments.start)
        return
    # Opening the model by its name would add a request to the Hub to each timing.
    source = str(ModelFolder.open(arguments.model).weight_files()[0].parent)
    with tempfile.TemporaryDirectory() as folder:
        saved = f"{folder}/saved"
        cache = None if arguments.cold else f"{folder}/compiled"
        first = in_new_process(source, arguments.quantization, cache, saved)
        size = sum(file.stat().st_size for file in Path(saved).rglob("*")) / 1e9
        print(
            f"saved {size:.2f} GB in {first['saving']:.2f} s, peak {first['peak']:.2f} -> {first['peak saving']:.2f} GB"
        )
        seconds = []
        for name, model in (("quantising", source), ("saved", saved)):
            runs = [in_new_process(model, arguments.quantization, cache, None) for _ in range(arguments.repeats)]
            seconds.append(median(run["seconds"] for run in runs))
            print(f"{name}: {seconds[-1]:.2f} s, peak {max(run['peak'] for run in runs):.2f} GB", flush=True)
    print(f"{seconds[0] / seconds[1]:.1f} times faster")


if __name__ == "__main__":
    main()
