"""Prometheus metrics under vLLM's names, and the figures of the periodic log line.

Every caller may see the overall load. Cache hits, lengths and timings tell of single requests, so they are by tenant.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from jax_engine.api.instance import ModelInstance
from jax_engine.core.request.types import Request
from jax_engine.core.updates import FinishReason, Update

# Why a decode worker computed a prompt that it was to pull.
Fallback = Literal[
    "unknown_peer", "unknown_handle", "mismatch", "peer_failed", "evicted", "no_room", "timeout", "prompt_logprobs"
]

# The bounds are vLLM's, since dashboards add up histograms from several servers.
_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FIRST = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_BETWEEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TOKENS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))

_LOAD_COUNTERS = {
    "prompt_tokens": "Tokens in prompts that have been computed",
    "generation_tokens": "Tokens generated",
    "num_preemptions": "Sequences that gave up their pages",
}
_COUNTERS = {
    "prefix_cache_queries": "Prompt tokens looked for in the prefix cache",
    "prefix_cache_hits": "Prompt tokens found there",
    "spec_decode_num_drafts": "Steps in which a sequence had drafts",
    "spec_decode_num_draft_tokens": "Tokens drafted",
    "spec_decode_num_accepted_tokens": "Drafted tokens accepted",
    "kv_transfer_pulled_tokens": "Prompt tokens whose pages came from another worker",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From arrival to a choice's first token", _FIRST),
    "inter_token_latency_seconds": ("Between a choice's tokens", _BETWEEN),
    "request_time_per_output_token_seconds": ("A choice's mean time between tokens", _BETWEEN),
    "e2e_request_latency_seconds": ("From arrival to a choice's end", _REQUEST),
    "request_queue_time_seconds": ("From arrival to the first step", _REQUEST),
    "request_prefill_time_seconds": ("From the first step to the first token", _REQUEST),
    "request_decode_time_seconds": ("From the first token to the last", _REQUEST),
    "request_prompt_tokens": ("Tokens in a prompt", _TOKENS),
    "request_generation_tokens": ("Tokens in an answer", _TOKENS),
    "kv_transfer_seconds": ("From asking a peer for a prompt's pages to having them", _FIRST),
}


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    pool_use: float = 0  # the share of the pages that sequences hold


class _Registry(CollectorRegistry):
    """Its metrics all have the same labels."""

    def __init__(self, labels: dict[str, str]) -> None:
        super().__init__()
        self.labels = labels

    def new(self, kind: Any, name: str, help: str, **options: Any) -> Any:
        return kind(f"vllm:{name}", help, list(self.labels), registry=self, **options).labels(**self.labels)

    def counters(self, label: str, values: object, name: str, help: str) -> dict[str, Counter]:
        """One for each of a `Literal`'s values."""
        counter = Counter(f"vllm:{name}", help, [*self.labels, label], registry=self)
        return {value: counter.labels(**self.labels, **{label: value}) for value in get_args(values)}


class _Series:
    """The metrics that only one tenant may see."""

    def __init__(self, labels: dict[str, str]) -> None:
        self.registry = registry = _Registry(labels)
        self.counters = {name: registry.new(Counter, name, help) for name, help in _COUNTERS.items()}
        self.histograms = {
            name: registry.new(Histogram, name, help, buckets=bounds) for name, (help, bounds) in _HISTOGRAMS.items()
        }
        self.fallbacks = registry.counters(
            "reason", Fallback, "kv_transfer_fallbacks", "Calls that pulled too few pages"
        )

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.counters[name].inc(amount)

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)


@dataclass
class _Choice:
    first: float
    last: float
    tokens: int = 0


@dataclass
class _Timeline:
    series: _Series
    arrival: float
    prompt_tokens: int
    open_choices: int
    choices: dict[int, _Choice] = field(default_factory=dict)


class Metrics:
    def __init__(self, model_name: str, by_tenant: bool) -> None:
        """Without `by_tenant`, all tenants are counted together, for a port that only the operator reads."""
        labels = {"model_name": model_name, "engine": "0"}
        self.prompt_tokens = self.generated_tokens = 0
        self.pulling = 0  # sequences that wait for their prompt's pages
        self._by_tenant = by_tenant
        self._series: dict[str, _Series] = defaultdict(lambda: _Series(labels))
        self._instance: ModelInstance | None = None
        self._timelines: dict[int, _Timeline] = {}
        self._preemptions = 0
        self._overall = overall = _Registry(labels)
        ProcessCollector(registry=overall)
        self._counters = {name: overall.new(Counter, name, help) for name, help in _LOAD_COUNTERS.items()}
        self._ended = overall.counters("finished_reason", FinishReason, "request_success", "Ended choices")
        self.held_pages = overall.new(Gauge, "kv_transfer_held_pages", "Pages of the prompts that wait to be pulled")
        overall.new(Gauge, "num_requests_running", "Sequences with pages").set_function(lambda: self.load().running)
        overall.new(Gauge, "num_requests_waiting", "Sequences without").set_function(lambda: self.load().waiting)
        overall.new(Gauge, "kv_cache_usage_perc", "The pool's use, 0 to 1").set_function(lambda: self.load().pool_use)

    def watch(self, instance: ModelInstance) -> None:
        self._instance, limits = instance, instance.limits
        labels = self._overall.labels | {"block_size": str(limits.block_size), "num_gpu_blocks": str(limits.pages)}
        Gauge("vllm:cache_config_info", "The pool's size", list(labels), registry=self._overall).labels(**labels).set(1)

    def writer(self, tenant: str) -> Callable[[], bytes]:
        """Writes what this tenant may see as Prometheus text, on any thread."""
        own = self._of(tenant).registry
        return lambda: generate_latest(self._overall) + generate_latest(own)

    def load(self) -> Load:
        """Read while the engine's thread runs, so its figures may be of neighbouring steps."""
        if self._instance is None:
            return Load()
        scheduler = self._instance.engine.loop.scheduler
        waiting = sum(map(len, list(scheduler.waiting.values()))) + self.pulling
        return Load(len(scheduler.running), waiting, 1 - scheduler.pool.available / self._instance.limits.pages)

    def arrived(self, id: int, request: Request, seconds_ago: float) -> None:
        arrival = time.monotonic() - seconds_ago
        self._timelines[id] = _Timeline(self._of(request.tenant), arrival, len(request.prompt), request.sampling.n)

    def pulled(self, tenant: str, tokens: int, seconds: float) -> None:
        if tokens:
            self._of(tenant).count(kv_transfer_pulled_tokens=tokens)
            self._of(tenant).observe(kv_transfer_seconds=seconds)

    def fell_back(self, tenant: str, reason: Fallback) -> None:
        self._of(tenant).fallbacks[reason].inc()

    def updated(self, updates: Sequence[Update]) -> None:
        now, tokens = time.monotonic(), 0
        for update in updates:
            timeline = self._timelines[update.request_id]
            if update.token_ids:
                choice = timeline.choices.get(update.choice) or self._began(timeline, update, now)
                if choice.last < now:  # Accepted drafts come together.
                    timeline.series.histograms["inter_token_latency_seconds"].observe(now - choice.last)
                choice.last, choice.tokens, tokens = now, choice.tokens + 1, tokens + 1
            if update.finish_reason:
                self._ended[update.finish_reason].inc()
                self._finished(timeline, update, now)
        self.generated_tokens += tokens
        self._counters["generation_tokens"].inc(tokens)
        if self._instance and (more := self._instance.engine.loop.scheduler.preemptions - self._preemptions):
            self._preemptions += more
            self._counters["num_preemptions"].inc(more)

    def _began(self, timeline: _Timeline, update: Update, now: float) -> _Choice:
        if not timeline.choices:
            self.prompt_tokens += timeline.prompt_tokens
            self._counters["prompt_tokens"].inc(timeline.prompt_tokens)
            timeline.series.count(prefix_cache_queries=timeline.prompt_tokens, prefix_cache_hits=update.cached_tokens)
        timeline.series.observe(time_to_first_token_seconds=now - timeline.arrival)
        return timeline.choices.setdefault(update.choice, _Choice(now, now))

    def _finished(self, timeline: _Timeline, update: Update, now: float) -> None:
        timeline.open_choices -= 1
        if not timeline.open_choices:
            del self._timelines[update.request_id]
        timeline.series.count(spec_decode_num_drafts=update.draft_steps, spec_decode_num_draft_tokens=update.drafted)
        timeline.series.count(spec_decode_num_accepted_tokens=update.accepted)
        if (choice := timeline.choices.get(update.choice)) is None or update.scheduled_at is None:
            return
        timeline.series.observe(
            e2e_request_latency_seconds=now - timeline.arrival,
            request_queue_time_seconds=max(update.scheduled_at - timeline.arrival, 0),
            request_prefill_time_seconds=choice.first - update.scheduled_at,
            request_decode_time_seconds=choice.last - choice.first,
            request_prompt_tokens=timeline.prompt_tokens,
            request_generation_tokens=choice.tokens,
        )
        if choice.tokens > 1:
            timeline.series.observe(
                request_time_per_output_token_seconds=(choice.last - choice.first) / (choice.tokens - 1)
            )

    def _of(self, tenant: str) -> _Series:
        return self._series[tenant if self._by_tenant else ""]
