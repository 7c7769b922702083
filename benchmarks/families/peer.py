"""Times llama.cpp through llama-cpp-python, with its default settings, on a GGUF file."""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import llama_cpp as library
import numpy as np

from benchmarks.families.models import Config
from benchmarks.families.random_gguf import random_file


class LlamaCpp:
    """Runs batches of random prompts greedily, and returns tokens a second."""

    def __init__(self, context: library.llama_context_p, batch: library.llama_batch, vocabulary: int) -> None:
        self._context = context
        self._batch = batch
        self._vocabulary = vocabulary

    def prefill_rate(self, count: int, length: int) -> float:
        prompts = self._new_prompts(count, length)
        start = time.perf_counter()
        self._step(prompts, 0)
        return count * length / (time.perf_counter() - start)

    def decode_rate(self, count: int, context: int, steps: int) -> float:
        chunks = self._step(self._new_prompts(count, context), 0)
        chunks = self._step(chunks, context)  # The first step of a new shape builds its graph.
        start = time.perf_counter()
        for step in range(steps):
            chunks = self._step(chunks, context + 1 + step)
        return count * steps / (time.perf_counter() - start)

    def _new_prompts(self, count: int, length: int) -> list[list[int]]:
        library.llama_memory_clear(library.llama_get_memory(self._context), False)
        return [random.choices(range(self._vocabulary), k=length) for _ in range(count)]

    def _step(self, chunks: list[list[int]], position: int) -> list[list[int]]:
        """Computes chunks of one length, and returns the next token of each as its next chunk."""
        batch = self._batch
        length = len(chunks[0])
        batch.n_tokens = len(chunks) * length
        for row in range(batch.n_tokens):
            sequence, offset = divmod(row, length)
            batch.token[row] = chunks[sequence][offset]
            batch.pos[row] = position + offset
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = sequence
            batch.logits[row] = offset == length - 1
        if status := library.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
        return [[self._best_token(row)] for row in range(length - 1, batch.n_tokens, length)]

    def _best_token(self, row: int) -> int:
        logits = np.ctypeslib.as_array(library.llama_get_logits_ith(self._context, row), (self._vocabulary,))
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise RuntimeError("llama.cpp's logits are not finite, so its timings would mean nothing")
        return best


@contextmanager
def open_llama_cpp(file: Path, threads: int, sequences: int, length: int) -> Iterator[LlamaCpp]:
    """It has room for this many sequences of this length."""
    library._logger.set_verbose(False)
    library.llama_backend_init()
    with ExitStack() as stack:
        if not (model := library.llama_model_load_from_file(bytes(file), library.llama_model_default_params())):
            raise RuntimeError(f"this llama.cpp cannot load {file}; use llama-cpp-python 0.3.38")
        stack.callback(library.llama_model_free, model)
        params = library.llama_context_default_params()
        params.n_seq_max = sequences
        params.n_ctx = params.n_batch = sequences * 256 * -(-length // 256)
        params.n_threads = params.n_threads_batch = threads
        if not (context := library.llama_init_from_model(model, params)):
            raise RuntimeError(f"llama.cpp cannot make a context of {params.n_ctx} tokens")
        stack.callback(library.llama_free, context)
        batch = library.llama_batch_init(params.n_batch, 0, 1)
        stack.callback(library.llama_batch_free, batch)
        peer = LlamaCpp(context, batch, library.llama_vocab_n_tokens(library.llama_model_get_vocab(model)))
        peer.prefill_rate(1, 2)  # This maps the weights into memory.
        yield peer


@contextmanager
def start_llama_cpp(config: Config, weights: str, threads: int, sequences: int, length: int) -> Iterator[LlamaCpp]:
    """The same, on a file of random weights."""
    with random_file(config, weights) as file, open_llama_cpp(file, threads, sequences, length) as peer:
        yield peer
