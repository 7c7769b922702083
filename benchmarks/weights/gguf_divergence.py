"""Measures llama.cpp's quantisation loss, with the windows and the original of `jax-engine perplexity --compare`.

    python -m benchmarks.weights.gguf_divergence MODEL TEXT FILE.gguf [FILE.gguf ...]

It needs llama-cpp-python.
"""

import argparse
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
from llama_cpp import Llama

from jax_engine.api.instance import ModelInstance
from jax_engine.api.quality import Quality
from jax_engine.cli.perplexity import read_blocks, windows_of
from jax_engine.core.config import EngineConfig

CONTEXT = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=16)
    arguments = parser.parse_args()
    peers = [Llama(str(file), n_ctx=CONTEXT, logits_all=True, verbose=False) for file in arguments.files]
    qualities = [Quality() for _ in peers]
    with closing(ModelInstance(EngineConfig(model=arguments.model, max_model_len=CONTEXT))) as original:
        for window in islice(windows_of(read_blocks(arguments.text), original.tokenizer, CONTEXT), arguments.windows):
            wanted = np.concatenate(list(original.runner.logits(window[:-1])))
            for peer, quality in zip(peers, qualities, strict=True):
                peer.reset()
                peer.eval(window[:-1])
                quality.add(np.array(window[1:]), peer.scores[: len(wanted)], wanted)
    for file, quality in zip(arguments.files, qualities, strict=True):
        print(file.name, f"{file.stat().st_size / 1e6:.1f} MB", quality.figures(compared=True))


if __name__ == "__main__":
    main()
