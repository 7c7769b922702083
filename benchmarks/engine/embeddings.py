"""Times the embedding of passages of mixed length, beside sentence-transformers on PyTorch and on ONNX Runtime.

Every engine goes from texts to vectors in float32, in a process of its own, and the engines take turns. jax-engine has
its default settings. sentence-transformers sorts the passages by length, and gets whichever batch size is fastest for
it. An error is the largest difference from its vectors in float64.
"""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack
from multiprocessing import Pipe
from pydoc_data.topics import topics

import numpy as np

from jax_engine import LLM

PEERS = {"torch": "PyTorch", "onnx": "ONNX Runtime", "onnx_fused": "ONNX Runtime, fused (O2)"}
BATCH_SIZES = (1, 2, 4, 8, 16, 32)
CHECKED = 200  # The errors are those of the first passages.
PAUSE = 0.5  # seconds before a turn, in which the previous engine's threads stop spinning


def passages(count):
    """Runs of Python's help topics, from 5 to 200 words long. Half have fewer than 60."""
    words = " ".join(map(topics.get, sorted(topics))).split()
    words = [word for word in words if any(map(str.isalnum, word))]
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(60), 0.7, count).clip(5, 200).astype(int)
    starts = random.integers(0, len(words) - 200, count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


class Ours:
    def __init__(self, model):
        self.llm = LLM(model, dtype="float32")

    def embed(self, texts):
        """Returns the seconds and the vectors."""
        start = time.perf_counter()
        outputs = self.llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
        seconds = time.perf_counter() - start
        self.tokens = [len(output.prompt_token_ids) for output in outputs]
        return seconds, np.array([output.outputs.embedding for output in outputs])


class Peer:
    """Calls embeddings_peer.py, which may run in another environment."""

    def __init__(self, stack, python, model, variant):
        self._connection, theirs = Pipe()
        command = [python, "-m", "benchmarks.engine.embeddings_peer", model, variant, str(theirs.fileno())]
        with theirs:
            stack.enter_context(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
        stack.enter_context(self._connection)
        self.versions = self._connection.recv()
        self.batch_size = 32

    def embed(self, texts):
        self._connection.send((texts, self.batch_size))
        seconds, vectors = self._connection.recv()
        return seconds, np.array(vectors)

    def choose_batch_size(self, texts):
        """Tries them on all the texts, since fewer would sort into batches with more padding."""
        self.embed(texts[:CHECKED])
        seconds = {}
        for self.batch_size in BATCH_SIZES:
            seconds[self.batch_size], _ = self.embed(texts)
        self.batch_size = min(seconds, key=seconds.get)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--peer-python", default=sys.executable, help="one that has sentence-transformers[onnx]")
    arguments = parser.parse_args()
    texts = passages(arguments.passages)
    with ExitStack() as stack:
        reference = Peer(stack, arguments.peer_python, arguments.model, "float64")
        _, exact = reference.embed(texts[:CHECKED])
    print(reference.versions)
    with ExitStack() as stack:
        ours = Ours(arguments.model)
        ours.embed(texts)
        print(f"{len(texts)} passages of {min(ours.tokens)} to {max(ours.tokens)} tokens, {sum(ours.tokens)} in all")
        engines = {"jax-engine": ours}
        for variant in arguments.peers:
            peer = Peer(stack, arguments.peer_python, arguments.model, variant)
            peer.choose_batch_size(texts)
            engines[f"{PEERS[variant]}, batches of {peer.batch_size}"] = peer
        seconds = {name: [] for name in engines}
        errors = {}
        for _ in range(arguments.rounds):
            for name, engine in engines.items():
                time.sleep(PAUSE)
                taken, vectors = engine.embed(texts)
                seconds[name].append(taken)
                errors[name] = np.abs(vectors[:CHECKED] - exact).max()
    for name, turns in seconds.items():
        rates = len(texts) / np.array(turns)
        ratio = np.median(np.divide(turns, seconds["jax-engine"]))
        spread = f"{np.median(rates):6.1f} passages/s ({rates.min():.1f} to {rates.max():.1f})"
        print(f"{name:40} {spread}, {ratio:.2f} times our time, error {errors[name]:.1e}")


if __name__ == "__main__":
    main()
