"""Times a server from its start until /health gives 200. A first start warms the caches, and is not counted."""

import argparse
from statistics import median

from benchmarks.serving.process import our_command, running


def seconds_to_ready(command):
    with running(command) as server:
        return server.seconds_to_ready


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("command", nargs="*", help="after --, another server's command, with {port} for its port")
    arguments = parser.parse_args()
    if arguments.command and not any("{port}" in word for word in arguments.command):
        parser.error("the command must hold {port}")
    command = arguments.command or our_command(arguments.model)
    print(f"first start {seconds_to_ready(command):.2f} s", flush=True)
    times = [seconds_to_ready(command) for _ in range(arguments.repeats)]
    print(f"warm start {median(times):.2f} s, the median of", *(f"{seconds:.2f}" for seconds in times))


if __name__ == "__main__":
    main()
