"""Tests and times the GPU kernels and two whole models, in under 10 minutes and with no download.

    pip install -e ".[cuda,test]"
    python benchmarks/gpu.py

Each part is a process of its own with a deadline, so one that hangs or aborts does not cost the others their turn.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The share of the time by which each part must have ended. What one leaves over goes to the next.
ENDS = {"tests": 0.27, "kernels": 0.62, "llama": 0.83, "qwen": 1}


def arguments_of(part: str, seconds: float, smoke: bool) -> list[str]:
    if part == "tests":
        chosen = "gpu and every_code" if smoke else "gpu or test_interpreted"
        workers = 0 if smoke else min(8, os.cpu_count() or 1)
        folders = ["tests/kernels", "tests/runner"]
        return ["pytest", "-q", "--tb=short", f"-n{workers}", "--dist=load", "-k", chosen, *folders]
    module = ["benchmarks.gpu_sweep", f"--seconds={seconds}"] if part == "kernels" else ["benchmarks.gpu_models", part]
    return module + ["--smoke"] * smoke


def run(arguments: list[str], seconds: float) -> str:
    """Says how it ended."""
    # The test workers share the card, so none may take most of its memory at the start.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    child = subprocess.Popen([sys.executable, "-um", *arguments], cwd=ROOT, env=environment, start_new_session=True)
    try:
        return f"failed with status {status}" if (status := child.wait(seconds)) else "ok"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=ENDS, default=list(ENDS))
    parser.add_argument("--seconds", type=float, default=585, help="the time for all the parts together [585]")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, interpreted on a CPU: the times mean nothing")
    options, start = parser.parse_args(), time.monotonic()
    if options.smoke:
        os.environ["JAX_PLATFORMS"] = "cpu"
    elif subprocess.call([sys.executable, "-c", "import jax, sys; sys.exit(jax.default_backend() != 'gpu')"]):
        sys.exit("JAX finds no GPU. Install jax-engine[cuda], or pass --smoke to try this script on a CPU.")
    outcomes = {}
    for part in filter(options.parts.__contains__, ENDS):
        print(f"\n== {part} ==", flush=True)
        seconds = start + ENDS[part] * options.seconds - time.monotonic()
        outcomes[part] = run(arguments_of(part, seconds, options.smoke), seconds)
    print(f"\nAfter {time.monotonic() - start:.0f} s:", "; ".join(f"{part} {how}" for part, how in outcomes.items()))
    sys.exit(set(outcomes.values()) != {"ok"})


if __name__ == "__main__":
    main()
