"""Times `jax-engine generate` from its start to its first token. A first run fills the caches, and is not counted."""

import argparse
import subprocess
import sys
import time
from statistics import median

from benchmarks.serving.process import MAIN


def seconds_to_first_token(model):
    command = [sys.executable, "-c", MAIN, "generate", model, "Why is the sky blue?", "--max-tokens", "4"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        _, log = process.communicate()
    if process.returncode:
        sys.exit(log.decode())
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    _, *times = (seconds_to_first_token(model) for _ in range(6))
    print(f"{median(times):.2f} s, the median of", *(f"{seconds:.2f}" for seconds in times))


if __name__ == "__main__":
    main()
