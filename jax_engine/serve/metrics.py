"""Prometheus metrics under vLLM's names, and the figures of the periodic log line.

Every caller may see the overall load. Cache hits, lengths and timings reveal single requests, so they are per tenant.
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

# Why a pull from a peer failed.
PullFailure = Literal["unknown_peer", "unknown_handle", "mismatch", "peer_failed", "timeout"]
# Why a decode worker computed a prompt instead of pulling its pages from the prefill worker.
FallbackReason = Literal[PullFailure, "evicted", "no_room", "prompt_logprobs"]

# The bounds are vLLM's, since dashboards add up histograms from several servers.
_REQUEST_BOUNDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FIRST_TOKEN_BOUNDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_INTER_TOKEN_BOUNDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_LENGTH_BOUNDS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))

_OVERALL_COUNTERS = {
    "prompt_tokens": "Tokens in prompts that have been computed",
    "generation_tokens": "Tokens generated",
    "num_preemptions": "Sequences that gave up their pages",
}
_TENANT_COUNTERS = {
    "prefix_cache_queries": "Prompt tokens looked for in the prefix cache",
    "prefix_cache_hits": "Prompt tokens found there",
    "mm_cache_queries": "Image tokens in answered prompts",
    "mm_cache_hits": "Those of them that were not encoded, as their pages or features were cached or pulled",
    "mm_encoded_tokens": "Image tokens that the encoder computed",
    "spec_decode_num_drafts": "Steps in which a sequence had drafts",
    "spec_decode_num_draft_tokens": "Tokens drafted",
    "spec_decode_num_accepted_tokens": "Drafted tokens accepted",
    "kv_transfer_pulled_tokens": "Prompt tokens whose pages came from another worker",
    "ec_transfer_pulled_tokens": "Image tokens whose features came from another worker",
}
_TENANT_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From arrival to a choice's first token", _FIRST_TOKEN_BOUNDS),
    "inter_token_latency_seconds": ("Between a choice's tokens", _INTER_TOKEN_BOUNDS),
    "request_time_per_output_token_seconds": ("A choice's mean time between tokens", _INTER_TOKEN_BOUNDS),
    "e2e_request_latency_seconds": ("From arrival to a choice's end", _REQUEST_BOUNDS),
    "request_queue_time_seconds": ("From arrival to the first step", _REQUEST_BOUNDS),
    "request_prefill_time_seconds": ("From the first step to the first token", _REQUEST_BOUNDS),
    "request_decode_time_seconds": ("From the first token to the last", _REQUEST_BOUNDS),
    "request_prompt_tokens": ("Tokens in a prompt", _LENGTH_BOUNDS),
    "request_generation_tokens": ("Tokens in an answer", _LENGTH_BOUNDS),
    "kv_transfer_seconds": ("From asking a peer for a prompt's pages to having them", _FIRST_TOKEN_BOUNDS),
}


class SchedulerStats(NamedTuple):
    """The numbers of sequences, and how full the KV pool is."""

    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0  # the fraction of the pages that sequences hold


class _Registry(CollectorRegistry):
    """A registry whose metrics all carry the same labels."""

    def __init__(self, labels: dict[str, str]) -> None:
        super().__init__()
        self.labels = labels

    def new(self, kind: Any, name: str, help: str, **options: Any) -> Any:
        return kind(f"vllm:{name}", help, list(self.labels), registry=self, **options).labels(**self.labels)

    def counters(self, label: str, values: object, name: str, help: str) -> dict[str, Counter]:
        """A counter for each value of the `Literal` type `values`, with that value as its `label`."""
        counter = Counter(f"vllm:{name}", help, [*self.labels, label], registry=self)
        return {value: counter.labels(**self.labels, **{label: value}) for value in get_args(values)}


class _TenantMetrics:
    """The metrics that only one tenant may see."""

    def __init__(self, labels: dict[str, str]) -> None:
        self.registry = registry = _Registry(labels)
        self.counters = {name: registry.new(Counter, name, help) for name, help in _TENANT_COUNTERS.items()}
        self.histograms = {
            name: registry.new(Histogram, name, help, buckets=bounds)
            for name, (help, bounds) in _TENANT_HISTOGRAMS.items()
        }
        self.fallbacks = registry.counters(
            "reason", FallbackReason, "kv_transfer_fallbacks", "Calls that pulled too few pages"
        )
        self.image_fallbacks = registry.counters(
            "reason", PullFailure, "ec_transfer_fallbacks", "Images whose features could not be pulled"
        )

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.counters[name].inc(amount)

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)


@dataclass
class _ChoiceTimes:
    """When a choice's first and latest tokens came."""

    first_time: float
    last_time: float
    tokens: int = 0


@dataclass
class _RequestTimeline:
    """What is needed to time one unfinished request."""

    metrics: _TenantMetrics
    arrival: float
    prompt_tokens: int
    image_tokens: int
    open_choices: int
    adapter_name: str | None
    choices: dict[int, _ChoiceTimes] = field(default_factory=dict)


class Metrics:
    """Records the service's requests and updates, on the event loop."""

    def __init__(self, model_name: str, by_tenant: bool) -> None:
        """Without `by_tenant`, all tenants are counted together, for a port that only the operator reads."""
        labels = {"model_name": model_name, "engine": "0"}
        self.prompt_tokens = self.generated_tokens = 0
        self.pulling = 0  # sequences that wait for their prompt's pages
        self._by_tenant = by_tenant
        self._tenants: dict[str, _TenantMetrics] = defaultdict(lambda: _TenantMetrics(labels))
        self._instance: ModelInstance | None = None
        self._timelines: dict[int, _RequestTimeline] = {}
        self._preemptions = 0
        self._overall = overall = _Registry(labels)
        ProcessCollector(registry=overall)
        self._counters = {name: overall.new(Counter, name, help) for name, help in _OVERALL_COUNTERS.items()}
        self._ended = overall.counters("finished_reason", FinishReason, "request_success", "Ended choices")
        self.held_pages = overall.new(Gauge, "kv_transfer_held_pages", "Pages of the prompts that wait to be pulled")
        self.held_image_bytes = overall.new(Gauge, "ec_transfer_held_bytes", "Features of the images that have handles")
        running = overall.new(Gauge, "num_requests_running", "Sequences with pages")
        running.set_function(lambda: self.scheduler_stats().running)
        waiting = overall.new(Gauge, "num_requests_waiting", "Sequences without")
        waiting.set_function(lambda: self.scheduler_stats().waiting)
        usage = overall.new(Gauge, "kv_cache_usage_perc", "The pool's use, 0 to 1")
        usage.set_function(lambda: self.scheduler_stats().kv_cache_usage)

    def watch(self, instance: ModelInstance) -> None:
        self._instance = instance
        limits = instance.limits
        labels = self._overall.labels | {"block_size": str(limits.block_size), "num_gpu_blocks": str(limits.pages)}
        labels["cache_dtype"] = instance.config.cache_quantization
        Gauge("vllm:cache_config_info", "The pool's size", list(labels), registry=self._overall).labels(**labels).set(1)

    def writer(self, tenant: str) -> Callable[[], bytes]:
        """Returns a function, for any thread, that writes what this tenant may see as Prometheus text."""
        metrics = self._for_tenant(tenant)
        registries = (self._overall, metrics.registry, self._adapters_in_use(metrics))
        return lambda: b"".join(map(generate_latest, registries))

    def scheduler_stats(self) -> SchedulerStats:
        """The engine's thread runs meanwhile, so the figures may come from different steps."""
        if self._instance is None:
            return SchedulerStats()
        scheduler = self._instance.engine.loop.scheduler
        waiting = sum(map(len, list(scheduler.waiting.values()))) + self.pulling
        return SchedulerStats(len(scheduler.running), waiting, scheduler.cache.usage)

    def record_arrival(self, id: int, request: Request, seconds_ago: float, adapter_name: str | None) -> None:
        arrival = time.monotonic() - seconds_ago
        metrics = self._for_tenant(request.tenant)
        image_tokens = sum(placed.crop.tokens for placed in request.crops.placed)
        prompt_tokens = 0 if request.encodes_only else len(request.prompt)
        self._timelines[id] = _RequestTimeline(
            metrics, arrival, prompt_tokens, image_tokens, request.sampling.n, adapter_name
        )

    def record_pull(self, tenant: str, tokens: int, seconds: float) -> None:
        if tokens:
            self._for_tenant(tenant).count(kv_transfer_pulled_tokens=tokens)
            self._for_tenant(tenant).observe(kv_transfer_seconds=seconds)

    def record_fallback(self, tenant: str, reason: FallbackReason) -> None:
        self._for_tenant(tenant).fallbacks[reason].inc()

    def record_image_pull(self, tenant: str, tokens: int) -> None:
        self._for_tenant(tenant).count(ec_transfer_pulled_tokens=tokens)

    def record_image_fallback(self, tenant: str, reason: PullFailure) -> None:
        self._for_tenant(tenant).image_fallbacks[reason].inc()

    def record_updates(self, updates: Sequence[Update]) -> None:
        now = time.monotonic()
        tokens = 0
        for update in updates:
            timeline = self._timelines[update.request_id]
            if update.token_ids:
                choice = timeline.choices.get(update.choice) or self._record_first_token(timeline, update, now)
                if choice.last_time < now:  # Accepted drafts arrive at once, and only the first is timed.
                    timeline.metrics.histograms["inter_token_latency_seconds"].observe(now - choice.last_time)
                choice.last_time = now
                choice.tokens += 1
                tokens += 1
            elif update.pooled is not None:  # It is timed as an answer's first token is.
                self._record_first_token(timeline, update, now)
            if update.finish_reason:
                self._ended[update.finish_reason].inc()
                self._record_finish(timeline, update, now)
        self.generated_tokens += tokens
        self._counters["generation_tokens"].inc(tokens)
        if self._instance and (new_preemptions := self._instance.engine.loop.scheduler.preemptions - self._preemptions):
            self._preemptions += new_preemptions
            self._counters["num_preemptions"].inc(new_preemptions)

    def _record_first_token(self, timeline: _RequestTimeline, update: Update, now: float) -> _ChoiceTimes:
        if not timeline.choices:
            self.prompt_tokens += timeline.prompt_tokens
            self._counters["prompt_tokens"].inc(timeline.prompt_tokens)
            timeline.metrics.count(prefix_cache_queries=timeline.prompt_tokens, prefix_cache_hits=update.cached_tokens)
        timeline.metrics.observe(time_to_first_token_seconds=now - timeline.arrival)
        return timeline.choices.setdefault(update.choice, _ChoiceTimes(now, now))

    def _record_finish(self, timeline: _RequestTimeline, update: Update, now: float) -> None:
        timeline.open_choices -= 1
        if not timeline.open_choices:
            del self._timelines[update.request_id]
        timeline.metrics.count(spec_decode_num_drafts=update.draft_steps, spec_decode_num_draft_tokens=update.drafted)
        timeline.metrics.count(spec_decode_num_accepted_tokens=update.accepted)
        timeline.metrics.count(mm_encoded_tokens=update.encoded_tokens)
        if (choice := timeline.choices.get(update.choice)) is None or update.scheduled_at is None:
            return
        if update.choice == 0:
            hits = max(timeline.image_tokens - update.encoded_tokens, 0)  # A preempted request may encode a crop twice.
            timeline.metrics.count(mm_cache_queries=timeline.image_tokens, mm_cache_hits=hits)
        timeline.metrics.observe(
            e2e_request_latency_seconds=now - timeline.arrival,
            request_queue_time_seconds=max(update.scheduled_at - timeline.arrival, 0),
            request_prefill_time_seconds=choice.first_time - update.scheduled_at,
            request_decode_time_seconds=choice.last_time - choice.first_time,
            request_prompt_tokens=timeline.prompt_tokens,
            request_generation_tokens=choice.tokens,
        )
        if choice.tokens > 1:
            timeline.metrics.observe(
                request_time_per_output_token_seconds=(choice.last_time - choice.first_time) / (choice.tokens - 1)
            )

    def _adapters_in_use(self, metrics: _TenantMetrics) -> CollectorRegistry:
        """The gauge by which gateways send a request to a replica that has its adapter in a slot."""
        if not (self._instance and (slots := self._instance.limits.adapter_slots)):
            return CollectorRegistry()
        own = [timeline for timeline in list(self._timelines.values()) if timeline.metrics is metrics]
        labels = {"max_lora": str(slots)}
        for label, is_running in (("running_lora_adapters", True), ("waiting_lora_adapters", False)):
            names = {timeline.adapter_name for timeline in own if bool(timeline.choices) == is_running}
            # Commas separate the names, so a name's own are percent-encoded.
            labels[label] = ",".join(sorted(name.replace("%", "%25").replace(",", "%2C") for name in names if name))
        registry = _Registry(labels)
        registry.new(Gauge, "lora_requests_info", "The adapters of unfinished requests").set_to_current_time()
        return registry

    def _for_tenant(self, tenant: str) -> _TenantMetrics:
        return self._tenants[tenant if self._by_tenant else ""]
