"""Times llama.cpp through llama-cpp-python, with its default settings, on a GGUF file."""

import random
import time
from contextlib import ExitStack
from pathlib import Path

import llama_cpp as library
import numpy as np


class LlamaCpp(ExitStack):
    """Runs batches of prompts greedily. It has room for `sequences` of this length, until its `with` block ends."""

    def __init__(self, file: Path, threads: int, sequences: int, length: int) -> None:
        super().__init__()
        library._logger.set_verbose(False)
        library.llama_backend_init()
        if not (model := library.llama_model_load_from_file(bytes(file), library.llama_model_default_params())):
            raise RuntimeError(f"this llama.cpp cannot load {file}; use llama-cpp-python 0.3.38")
        self.callback(library.llama_model_free, model)
        params = library.llama_context_default_params()
        params.n_seq_max = sequences
        params.n_ctx = params.n_batch = sequences * 256 * -(-length // 256)
        params.n_threads = params.n_threads_batch = threads
        self._context = library.llama_init_from_model(model, params)
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot make a context of {params.n_ctx} tokens")
        self.callback(library.llama_free, self._context)
        self._batch = library.llama_batch_init(params.n_batch, 0, 1)
        self.callback(library.llama_batch_free, self._batch)
        self._vocabulary = library.llama_vocab_n_tokens(library.llama_model_get_vocab(model))
        self.prefill_rate(1, 2)  # This maps the weights into memory.

    def seconds(self, prompts: list[list[int]], steps: int) -> tuple[float, float]:
        """The time of the prompts' prefill, and that of the decode steps after it."""
        library.llama_memory_clear(library.llama_get_memory(self._context), False)
        length = len(prompts[0])
        start = time.perf_counter()
        chunks = self._step(prompts, 0)
        prefill = time.perf_counter() - start
        if steps:
            chunks = self._step(chunks, length)  # The first step of a new shape builds its graph.
        start = time.perf_counter()
        for step in range(steps):
            chunks = self._step(chunks, length + 1 + step)
        return prefill, time.perf_counter() - start

    def prefill_rate(self, count: int, length: int) -> float:
        return count * length / self.seconds(self._random_prompts(count, length), 0)[0]

    def decode_rate(self, count: int, context: int, steps: int) -> float:
        return count * steps / self.seconds(self._random_prompts(count, context), steps)[1]

    def _random_prompts(self, count: int, length: int) -> list[list[int]]:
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
