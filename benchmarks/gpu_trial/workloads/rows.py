"""Workloads of the operations that take each token by itself: norms, routing, the sum over experts, and sampling."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.gpu_trial.random_arrays import activations, noise
from benchmarks.gpu_trial.trial import Trial
from benchmarks.gpu_trial.workloads.attention import PAGE
from benchmarks.gpu_trial.workloads.workload import Arrays, Workload
from jax_engine.core.plan import MAX_LOGIT_BIASES, PLAIN_ROW, ROW
from jax_engine.kernels.interface import Backend, LogitEdits, Normalization, Routing, Samples, SamplingOptions


@dataclass(frozen=True)
class Norm(Workload):
    operation = "norm"

    width: int

    @property
    def name(self) -> str:
        return f"norm, width {self.width}, {self.tokens} tokens"

    @property
    def bytes(self) -> float:
        return 8 * self.tokens * self.width

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        inputs, update = (activations(name, self.tokens, self.rows, self.width) for name in ("inputs", "update"))
        return Arrays(jnp.int32(self.tokens), (inputs, update, noise("gains", self.width, dtype=jnp.float32)))

    def call(self, backend: Backend, shared: Any, layer: Any, state: None) -> tuple[Any, None]:
        return backend.norm(*layer, None, Normalization(1e-5), shared), None


@dataclass(frozen=True)
class GatedNorm(Workload):
    operation = "gated_norm"

    groups: int
    size: int
    gate_first: bool = False

    @property
    def name(self) -> str:
        return f"gated norm, {self.groups} x {self.size}, {self.tokens} tokens"

    @property
    def bytes(self) -> float:
        return 6 * self.tokens * self.groups * self.size

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        shape = self.groups, self.size
        inputs, gates = (activations(name, self.tokens, self.rows, *shape) for name in ("inputs", "gates"))
        return Arrays(jnp.int32(self.tokens), (inputs, gates, noise("gains", *shape, dtype=jnp.float32)))

    def call(self, backend: Backend, shared: Any, layer: Any, state: None) -> tuple[Array, None]:
        return backend.gated_norm(*layer, 1e-6, self.gate_first, shared), None


@dataclass(frozen=True)
class Route(Workload):
    operation = "route_and_sort"

    experts: int
    top: int

    @property
    def name(self) -> str:
        return f"routing, {self.top} of {self.experts}, {self.tokens} tokens"

    @property
    def bytes(self) -> float:
        return 4 * self.tokens * (self.experts + 3 * self.top)

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        logits = activations("logits", self.tokens, self.rows, self.experts, dtype=jnp.float32)
        return Arrays(jnp.int32(self.tokens), logits)

    def call(self, backend: Backend, shared: Any, layer: Array, state: None) -> tuple[Routing, None]:
        return backend.route_and_sort(layer, self.top, True, 0, self.experts, shared), None

    def compared(self, result: Routing) -> dict[str, Array]:
        """One expert's rows may come in any order, so the comparison ignores that order."""
        rows = result.dispatch.rows[: self.tokens * self.top]
        return {
            "choices": result.choices[: self.tokens],
            "weights": result.weights[: self.tokens],
            "served": result.served[: self.tokens],
            "counts": result.dispatch.counts,
            "experts of the sorted rows": result.choices.ravel()[rows],
            "rows": jnp.sort(rows),
        }


@dataclass(frozen=True)
class Combine(Workload):
    """The weighted sum of each token's outputs from its experts."""

    operation = "combine"

    top: int
    width: int

    @property
    def name(self) -> str:
        return f"combine, {self.top} x {self.width}, {self.tokens} tokens"

    @property
    def bytes(self) -> float:
        return 2 * self.tokens * (self.top + 1) * self.width

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        outputs = activations("outputs", self.tokens, self.rows, self.top, self.width)
        weights = activations("weights", self.tokens, self.rows, self.top, dtype=jnp.float32)
        return Arrays(jnp.int32(self.tokens), (outputs, weights, jnp.isfinite(weights)))

    def call(self, backend: Backend, shared: Any, layer: Any, state: None) -> tuple[Array, None]:
        return backend.combine(*layer, shared), None


_HISTORY = 10 * PAGE
_TOP_COUNT = 20
_FILTERED = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
_PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.3}
# The rows of a workload take these options in turn.
_REQUESTS: dict[str, list[dict[str, float]]] = {
    "greedy": [{}],
    "top-k and top-p": [_FILTERED],
    "every option": [
        {},
        _FILTERED,
        {"temperature": 2},
        {"temperature": 1, "top_p": 0.6},
        {"temperature": 2, "min_p": 0.3},
        {"bias_count": _HISTORY},
        {"history_length": _HISTORY - 3, "prompt_length": _HISTORY // 2, **_PENALTIES},
        {"is_given": 1, "given_token": 5},
    ],
}


@dataclass(frozen=True)
class Sample(Workload):
    """Sampling. In the workload named "every option", each row also has a mask and asks for logprobs."""

    operation = "sample"
    rounded_rows = 1

    vocabulary: int
    requests: str

    @property
    def name(self) -> str:
        return f"sampling, {self.requests}, {self.tokens} x {self.vocabulary}"

    @property
    def bytes(self) -> float:
        return 4 * self.tokens * self.vocabulary

    @property
    def _has_every_option(self) -> bool:
        return self.requests == "every option"

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        rows = PLAIN_ROW.repeat(self.rows)
        kinds = _REQUESTS[self.requests]
        for row in range(self.tokens):
            per_row = {"seed_low": row, "position": _HISTORY, "wants_logprobs": self._has_every_option}
            for field, value in (kinds[row % len(kinds)] | per_row).items():
                rows[field][row] = value
        options = SamplingOptions(**{field: rows[field].copy() for field in ROW.names})
        logits = activations("logits", self.tokens, self.rows, self.vocabulary, dtype=jnp.float32, spread=3)
        # The best tokens are those that are biased and penalised, so that either changes the answer.
        best = np.argpartition(-np.asarray(logits), _HISTORY)[:, :_HISTORY].astype(np.int32)
        bias_ids = np.pad(best, [(0, 0), (0, MAX_LOGIT_BIASES - _HISTORY)])
        bias_values = np.full(bias_ids.shape, -5, np.float32)
        allowed = np.full((self.rows, -(-self.vocabulary // 32)), 2**32 - 1, np.uint32)
        if self._has_every_option:
            allowed = noise("allowed", *allowed.shape, dtype=jnp.uint32)
        pages = np.arange(best.size // PAGE, dtype=np.int32).reshape(self.rows, -1)
        edits = LogitEdits(allowed, bias_ids, bias_values, best.reshape(-1, PAGE), pages)
        return Arrays(jnp.int32(self.tokens), jax.device_put((logits, options, edits)))

    def call(self, backend: Backend, shared: Any, layer: Any, state: None) -> tuple[Samples, None]:
        return backend.sample(*layer, shared, _TOP_COUNT, False), None

    def compared(self, result: Samples) -> dict[str, Array]:
        parts = {"tokens": result.tokens, "valid": result.valid}
        if self._has_every_option:
            parts |= {"ranks": result.ranks, "top ids": result.top_ids}
            parts |= {"probabilities": jnp.exp(result.logprobs), "top probabilities": jnp.exp(result.top_logprobs)}
        return {name: part[: self.tokens] for name, part in parts.items()}
