"""Random sequences for a back end's recurrent operations to take in chunks, and their results in float64."""

from abc import ABC, abstractmethod

import jax
import numpy as np
from scipy.special import expit

from jax_engine.kernels.interface import Recurrence, RecurrenceWeights, StateBatch

BUCKET = 64
SLOTS = 24


class StateCase(ABC):
    """`data[sequence]` lists that sequence's inputs, each of which has the token as its first axis."""

    lengths: list[int]
    data: list[list[np.ndarray]]

    @abstractmethod
    def pool_shape(self, backend): ...

    @abstractmethod
    def step(self, backend, inputs, pool, batch):
        """Returns the outputs as one array, and the pool."""

    @abstractmethod
    def expected(self, sequence): ...

    def new_pool(self, backend):
        shape = self.pool_shape(backend)
        return np.full(shape.shape, np.nan, shape.dtype)

    def compiled(self, backend, **options):
        return jax.jit(lambda *arguments: self.step(backend, *arguments), **options)

    def batch(self, chunks, reads, writes):
        """A step's inputs and `StateBatch`, for chunks of (sequence, positions). The padding is NaN."""
        tokens = [(sequence, position) for sequence, positions in chunks for position in positions]
        inputs = [np.full((BUCKET, *part.shape[1:]), np.nan, "f") for part in self.data[0]]
        for row, (sequence, position) in enumerate(tokens):
            for array, part in zip(inputs, self.data[sequence], strict=True):
                array[row] = part[position]
        padding = [0] * (len(self.lengths) + 1 - len(chunks))
        starts = np.cumsum([0, *(len(positions) for _, positions in chunks), *padding], dtype=np.int32)
        padded_writes = np.array([*writes, *[0] * (BUCKET - len(writes))], np.int32)
        return inputs, StateBatch(starts, np.array([*reads, *padding], np.int32), padded_writes)

    def run(self, backend, seed, chunk_sizes=(1, 1, 2, 5, 17)):
        """Returns each sequence's outputs, from steps of random chunks.

        A chunk keeps its state at up to three random tokens, sometimes in the slot that it read. The sequence goes on
        from one of those, as after a rejected draft. Each step must leave every other slot as it was.
        """
        random = np.random.default_rng(seed)
        step = self.compiled(backend)
        pool = self.new_pool(backend)
        outputs = [[] for _ in self.lengths]
        held = [0] * len(self.lengths)
        while active := [sequence for sequence, done in enumerate(outputs) if len(done) < self.lengths[sequence]]:
            free = [slot for slot in random.permutation(range(1, SLOTS)) if slot not in held]
            chunks, reads, writes, accepted = [], [], [], []
            for sequence in random.permutation(active):
                first = len(outputs[sequence])
                positions = range(first, min(first + random.choice(chunk_sizes), self.lengths[sequence]))
                keeping = random.permutation(len(positions))[: random.integers(1, 4)]
                slots = np.zeros(len(positions), np.int32)
                slots[keeping] = [free.pop() for _ in keeping]
                if held[sequence] and random.random() < 0.5:
                    slots[random.choice(keeping)] = held[sequence]
                chunks.append((sequence, positions))
                reads.append(held[sequence])
                accepted.append(slice(len(writes), len(writes) + keeping[0] + 1))
                writes.extend(slots)
                held[sequence] = slots[keeping[0]]
            inputs, batch = self.batch(chunks, reads, writes)
            results, updated = jax.device_get(step(inputs, pool, batch))
            untouched = [slot for slot in range(1, SLOTS) if slot not in writes]
            np.testing.assert_array_equal(updated[untouched], pool[untouched])
            pool = updated
            for (sequence, _), rows in zip(chunks, accepted, strict=True):
                outputs[sequence].extend(results[rows])
        return [np.array(done) for done in outputs]


class ConvolutionCase(StateCase):
    def __init__(self, lengths, widths, taps, has_biases, activation):
        random = np.random.default_rng(sum(lengths))
        self.lengths = lengths
        self.activation = activation
        self.data = [[random.normal(size=(n, width)).astype("f") for width in widths] for n in lengths]
        self.weights = tuple(random.normal(size=(width, taps)).astype("f") for width in widths)
        self.biases = tuple(random.normal(size=width).astype("f") for width in widths if has_biases)

    def pool_shape(self, backend):
        return backend.convolution_pool_shape(SLOTS, *np.concatenate(self.weights).shape)

    def step(self, backend, inputs, pool, batch):
        weights, biases = jax.tree.map(jax.numpy.asarray, (self.weights, self.biases))
        outputs, pool = backend.convolve(tuple(inputs), weights, biases, self.activation, pool, batch)
        assert [part.shape for part in outputs] == [part.shape for part in inputs]
        return jax.numpy.concatenate(outputs, axis=1), pool

    def expected(self, sequence):
        inputs = np.concatenate(self.data[sequence], axis=1).astype(np.float64)
        channels = zip(inputs.T, np.concatenate(self.weights), strict=True)
        sums = np.stack([np.convolve(signal, taps[::-1])[: len(signal)] for signal, taps in channels], axis=1)
        sums += np.concatenate(self.biases) if self.biases else 0
        return sums * expit(sums) if self.activation == "silu" else sums


class RecurrenceCase(StateCase):
    def __init__(self, lengths, rule, key_heads, heads, key_size, value_size):
        random = np.random.default_rng(sum(lengths))
        self.lengths = lengths
        self.kind = Recurrence(rule)
        self.shape = (heads, key_size, value_size)
        shapes = [(key_heads, key_size), (key_heads, key_size), (heads, value_size), (heads,), (heads,)]
        self.data = [[random.normal(size=(n, *shape)).astype("f") for shape in shapes] for n in lengths]
        for queries, keys, _, steps, _ in self.data:
            queries /= key_size**0.5
            keys[1::7] *= 1e-3  # These are short enough for the delta rule's epsilon to matter.
            steps *= 3
        log_decay, step_bias, skip = random.normal([[-2], [-1], [0]], 1, (3, heads)).astype("f")
        self.weights = RecurrenceWeights(log_decay, step_bias, skip if rule == "mamba" else None)

    def pool_shape(self, backend):
        return backend.recurrence_pool_shape(SLOTS, *self.shape)

    def operands(self, inputs):
        strengths = inputs[4] if self.kind.rule == "delta" else None
        return *inputs[:4], strengths, jax.tree.map(jax.numpy.asarray, self.weights), self.kind

    def step(self, backend, inputs, pool, batch):
        return backend.recur(*self.operands(inputs), pool, batch)

    def expected(self, sequence):
        queries, keys, values, steps, strengths = (part.astype(np.float64) for part in self.data[sequence])
        heads, key_size, value_size = self.shape
        log_decay, step_bias, skip = self.weights
        intervals = np.logaddexp(0, steps + step_bias)
        outputs = np.zeros_like(values)
        for head in range(heads):
            state = np.zeros((key_size, value_size))
            key_head = head * keys.shape[1] // heads
            for token, (q, k, v) in enumerate(
                zip(queries[:, key_head], keys[:, key_head], values[:, head], strict=True)
            ):
                state *= np.exp(-np.exp(np.float64(log_decay[head])) * intervals[token, head])
                if self.kind.rule == "delta":
                    q, k = (x / np.sqrt(x @ x + 1e-6) for x in (q, k))
                    state += np.outer(k, expit(strengths[token, head]) * (v - k @ state))
                    outputs[token, head] = q @ state / np.sqrt(key_size)
                else:
                    state += np.outer(k, intervals[token, head] * v)
                    outputs[token, head] = q @ state + skip[head] * v
        return outputs
