"""The engine's settings. Each is declared once; the Python argument, the flag and its help all come from here."""

import difflib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jax_engine.core import checks

_INT32_MAX = 2**31 - 1
DRAFT_MODEL_KEYS = ("model", "revision", "quantization", "max_model_len")
HOST_SETTINGS = ("nnodes", "node_rank", "master_addr", "master_port", "detect_hosts", "distributed_timeout_seconds")


def setting(default: Any, help: str, kind: Callable[[str], Any], check: Callable[[str, Any], Any] | None = None) -> Any:
    """Declares a field of `Settings`.

    `kind` parses the flag's text. `check` validates a value and returns the one to keep; it is skipped for None if None
    is the default.
    """
    return field(default=default, metadata={"help": help, "kind": kind, "check": check or _CHECKS[kind]})


def between(lowest: int, highest: int) -> Callable[[str, Any], int]:
    return partial(checks.integer, lowest=lowest, highest=highest)


def one_of(*choices: str, **aliases: str) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or aliases.get(value, value) not in choices:
            raise ValueError(f"{name} {checks.shown(value)} is not supported; use one of: {', '.join(choices)}")
        return aliases.get(value, value)

    return check


def _path_or_name(name: str, value: Any) -> str:
    return checks.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value, 4096)


def _page_size(name: str, value: Any) -> int:
    if checks.integer(name, value, 16, 1024) % 16:
        raise ValueError(f"{name} must be a multiple of 16, not {value}")
    return int(value)


_CHECKS: dict[object, Callable[[str, Any], Any]] = {int: between(1, _INT32_MAX), bool: checks.flag, str: _path_or_name}


@dataclass(frozen=True)
class Settings:
    """A frozen dataclass of `setting` fields, checked as it is made."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if value is not None or declared.default is not None:
                object.__setattr__(self, declared.name, declared.metadata["check"](declared.name, value))


@dataclass(frozen=True)
class SpeculativeConfig(Settings):
    """The keys of the `speculative_config` setting."""

    method: str = setting("ngram", "what drafts", str, one_of("ngram", "draft_model"))
    num_speculative_tokens: int = setting(5, "the most drafts a step for one sequence", int, between(1, 32))
    prompt_lookup_min: int | None = setting(None, "the shortest n-gram to match", int, between(1, 16))
    prompt_lookup_max: int | None = setting(None, "the longest n-gram to match", int, between(1, 16))
    model: str | None = setting(None, "the draft model's name or folder", str)
    revision: str | None = setting(None, "its revision", str)
    quantization: str | None = setting(None, "as the engine's", str)
    max_model_len: int | None = setting(None, "no drafts are made beyond this length", int, between(2, _INT32_MAX))

    @classmethod
    def from_mapping(cls, mapping: object) -> "SpeculativeConfig":
        if not isinstance(mapping, Mapping):
            raise ValueError(f"speculative_config must be a dict, not {checks.shown(mapping)}")
        values = {name: value for name, value in mapping.items() if value is not None}
        if values.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling
            del values["model"]
        method = values.setdefault("method", "draft_model" if "model" in values else "ngram")
        method_keys = ("prompt_lookup_min", "prompt_lookup_max") if method == "ngram" else DRAFT_MODEL_KEYS
        try:
            cls(method=method)
            if unknown := [name for name in values if name not in ("method", "num_speculative_tokens", *method_keys)]:
                raise ValueError(f"{checks.shown(unknown[0])} is not supported with the method {method}")
            config = cls(**values)
            if method == "draft_model" and not config.model:
                raise ValueError("the method draft_model needs a model")
            if not config.ngram_sizes:
                raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        except ValueError as error:
            raise ValueError(f"speculative_config: {error}") from None
        return config

    def as_mapping(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def ngram_sizes(self) -> range:
        longest = self.prompt_lookup_max or max(4, self.prompt_lookup_min or 0)
        return range(self.prompt_lookup_min or min(2, longest), longest + 1)


@dataclass(frozen=True)
class EngineConfig(Settings):
    """The settings that `LLM` and the commands share, under vLLM's names wherever vLLM has them."""

    model: str = setting("", "a model's name on the Hugging Face Hub, or its folder", str)
    tokenizer: str | None = setting(None, "a name or folder to take the tokenizer from, if not the model's", str)
    revision: str | None = setting(None, "the model's branch, tag or commit on the Hub", str)
    dtype: str = setting(
        "auto",
        "bfloat16 or float32, for the weights and the KV pool; auto is bfloat16 on a GPU or for a 16-bit checkpoint",
        str,
        one_of("auto", "bfloat16", "float32", float="float32"),
    )
    quantization: str | None = setting(
        None,
        "int8 or int4 quantises the weights as they load; a quantised checkpoint is recognised without it",
        str,
        one_of("int8", "int4", "gptq", "awq", "compressed-tensors", gptq_marlin="gptq", awq_marlin="awq"),
    )
    load_format: str = setting(
        "auto", "auto or safetensors; dummy gives random weights", str, one_of("auto", "safetensors", "dummy")
    )
    generation_config: str = setting(
        "auto", "auto takes sampling defaults from generation_config.json; vllm does not", str, one_of("auto", "vllm")
    )
    max_model_len: int | None = setting(
        None,
        "the most tokens in a prompt and its answer; unset, the model's limit or what fits",
        int,
        between(2, _INT32_MAX),
    )
    max_num_seqs: int = setting(128, "the most sequences that run at once", int, between(1, 2**14))
    max_num_batched_tokens: int | None = setting(
        None, "the most tokens in one step; unset, 512 on a CPU and 4096 elsewhere", int, between(1, 2**17)
    )
    block_size: int = setting(16, "the tokens in a page of the KV pool, a multiple of 16", int, _page_size)
    kv_cache_tokens: int | None = setting(
        None, "the size of the KV pool; unset on a CPU, an eighth of the memory, up to 4 GiB", int
    )
    gpu_memory_utilization: float = setting(
        0.9,
        "the share of JAX's accelerator memory that the engine may fill; kv_cache_tokens overrules it",
        float,
        partial(checks.number, lowest=0, highest=1, above=True),
    )
    enable_prefix_caching: bool = setting(True, "reuse the pages of a prompt's beginning", bool)
    max_logprobs: int = setting(20, "the most alternatives that a request may ask logprobs for", int, between(0, 2**16))
    logprobs_mode: str = setting(
        "raw_logprobs",
        "raw_logprobs are the model's; processed_logprobs are those that a token was drawn from",
        str,
        one_of("raw_logprobs", "processed_logprobs"),
    )
    seed: int | None = setting(
        None, "makes requests that have no seed repeatable", int, between(checks.INT64_MIN, checks.INT64_MAX)
    )
    tensor_parallel_size: int = setting(1, "the devices that each layer is divided over", int)
    enable_expert_parallel: bool = setting(
        False, "give each of those devices whole experts, rather than a part of every expert", bool
    )
    speculative_config: Mapping[str, Any] | None = setting(
        None,
        'a drafter, as JSON: {"method": "ngram"} or {"method": "draft_model", "model": NAME}',
        json.loads,
        lambda name, value: SpeculativeConfig.from_mapping(value).as_mapping(),
    )
    async_scheduling: bool = setting(True, "launch each step before the last is read", bool)
    kernel_backend: str = setting(
        "auto", "cpu (native), gpu (Pallas), tpu, xla or auto", str, one_of("auto", "cpu", "gpu", "tpu", "xla")
    )
    batch_invariant: bool = setting(
        False, "make a request's bits independent of all others on a GPU, as they are on the native CPU kernels", bool
    )
    compilation_cache_dir: str | None = setting(None, "where JAX keeps compiled steps, for the whole process", str)
    nnodes: int = setting(1, "the hosts that the model is divided over; each runs the same command", int)
    node_rank: int = setting(
        0, "this host's index among them; host 0 schedules and serves", int, between(0, _INT32_MAX)
    )
    master_addr: str = setting("127.0.0.1", "host 0's address, on a network that you trust", str)
    master_port: int = setting(29501, "host 0 listens for the others on this port and the next", int, between(1, 65534))
    detect_hosts: bool = setting(
        False, "have JAX find nnodes, node_rank and master_addr, on a TPU slice, Slurm, Open MPI or Kubernetes", bool
    )
    distributed_timeout_seconds: int = setting(600, "how long the hosts wait for each other to start", int)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.node_rank >= self.nnodes:
            raise ValueError(f"node_rank {self.node_rank} must be less than nnodes, which is {self.nnodes}")
        if self.detect_hosts and (self.nnodes, self.master_addr) != (EngineConfig.nnodes, EngineConfig.master_addr):
            raise ValueError("detect_hosts finds nnodes, node_rank and master_addr, so leave them unset")

    @property
    def spans_hosts(self) -> bool:
        return self.nnodes > 1 or self.detect_hosts

    def require_one_host(self, feature: str) -> None:
        if self.spans_hosts:
            raise ValueError(f"{feature} is not supported for a model over several hosts")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "EngineConfig":
        """Also accepts vLLM's other settings, with values that change nothing. As in vLLM, None means unset."""
        supported = [declared.name for declared in fields(cls)]
        for name, value in settings.items():
            if name in supported:
                continue
            if name not in VLLM_SETTINGS:
                close = difflib.get_close_matches(name, supported, n=1)
                raise ValueError(f"the setting {name} is not supported" + (f"; is it {close[0]}?" if close else ""))
            harmless = VLLM_SETTINGS[name]
            if harmless is not ANY and value is not None and value not in harmless:
                raise ValueError(f"{name}={checks.shown(value)} is not supported")
        return cls(**{name: value for name, value in settings.items() if name in supported and value is not None})


ANY: tuple[object, ...] = (True, False, ...)  # stands for every value

# vLLM's settings that we do not have, each with the values besides None that cannot change an answer.
VLLM_SETTINGS: dict[str, tuple[object, ...]] = {
    "disable_custom_all_reduce": ANY,
    "disable_log_stats": ANY,
    "enable_chunked_prefill": ANY,
    "enable_sleep_mode": ANY,  # An engine can always sleep.
    "enforce_eager": ANY,
    "trust_remote_code": ANY,  # No code from a model's folder is ever run.
    "use_tqdm_on_load": ANY,
    "enable_lora": (False,),
    "skip_tokenizer_init": (False,),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "pipeline_parallel_size": (1,),
    "swap_space": (0, 4),  # 4 is vLLM's default, which its callers pass on.
    "distributed_executor_backend": ("mp", "uni"),
    "kv_cache_dtype": ("auto",),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs", "priority"),
    "tokenizer_mode": ("auto",),
    "hf_overrides": ({},),
    "tokenizer_revision": (),
}


@dataclass(frozen=True, eq=False)
class Limits:
    """The bounds that are fixed at start-up, which requests, the scheduler and the runner all keep to."""

    vocab_size: int
    token_bits: np.ndarray  # the mask of the ids that the tokenizer has; a model's vocabulary may be padded with others
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    block_size: int
    pages: int  # They are numbered from 1. Page 0 is the null page, which padding points at.
    window: int = 0  # the most tokens that a window layer's query sees, itself included; 0 if there is no such layer
    window_pages: int = 0  # of the window layers' pool, numbered as `pages` are
    state_slots: int = 0  # of the recurrent layers' pool, numbered likewise; 0 if there is no such layer

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)

    @property
    def top_count(self) -> int:
        """How many top logprobs the sampler has room for in each row."""
        return min(self.max_logprobs, self.vocab_size)


def pages_behind(window: int, page_size: int) -> int:
    """How many pages before its own a token's window can reach."""
    return -(-(window - 1) // page_size)


class GroupSizes(NamedTuple):
    """Values for the fields of `Limits` that have these names."""

    window_pages: int
    state_slots: int


def smallest_groups(length: int, window: int, page_size: int, budget: int, overlap: bool) -> GroupSizes:
    """The fewest window pages and state slots with which a sequence of `length` tokens finishes, in whole chunks.

    `budget` is the most tokens in a step. A model with no recurrent layer ignores the slots.

    Pools of this size have no room for other sequences or for the prefix cache. Each further sequence that decodes
    holds `pages_behind` + 1 window pages and one slot, or two slots with structured outputs. Keeping a conversation
    cached takes up to two more windows and four more slots, and d drafts take d + 1 slots out of half the spare ones.
    """

    def pages_touched(tokens: int) -> int:  # by a run of tokens that starts anywhere in a page
        return -(-(page_size - 1 + tokens) // page_size)

    pages = pages_behind(window, page_size) + pages_touched(budget)
    if overlap:  # The chunk in flight keeps its pages until its flags are read, even those that the window has passed.
        pages = max(pages, pages_touched(2 * budget))
    return GroupSizes(
        window_pages=min(pages, -(-length // page_size)) if window else 0,
        state_slots=3,  # the snapshot that it resumes from, and its state before and after a token whose mask is late
    )
