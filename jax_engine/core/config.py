"""The engine's settings. Each is declared once; the Python argument, the flag and its help all come from here."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from jax_engine.core import checks
from jax_engine.core.media_settings import MOST_IMAGES, media_domains, media_folder, modality_limits, processor_options
from jax_engine.core.settings import (
    INT32_MAX,
    Settings,
    between,
    joined,
    json_mapping,
    likely_meant,
    one_of,
    path_or_name,
    setting,
    size_between,
)
from jax_engine.core.speculative_config import DRAFT_METHODS, checked_speculation, unsupported_drafter
from jax_engine.core.vllm_settings import VLLM_SETTINGS

logger = logging.getLogger(__name__)

_STORED_QUANTIZATIONS = ("gptq", "awq", "compressed-tensors", "modelopt", "mxfp4", "gguf")
_QUANTIZATION_ALIASES = {
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "fbgemm_fp8": "fp8",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "gpt_oss_mxfp4": "mxfp4",
}
HOST_SETTINGS = ("nnodes", "node_rank", "master_addr", "master_port", "detect_hosts", "distributed_timeout_seconds")
# These say where a model's files come from. Whoever compares two models compares the files' contents instead.
SOURCE_SETTINGS = ("model", "revision", "tokenizer_revision", "download_dir", "hf_token")
# The keys of generation_config.json that are defaults for sampling, with their names in `SamplingParams`.
_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
GENERATION_KEYS = {key: key for key in _SAME_NAMES} | {"max_new_tokens": "max_tokens"}

_DTYPE_ALIASES = {"float": "float32", "half": "bfloat16", "float16": "bfloat16"}
# The values of kv_cache_dtype that quantise, with the type that each stores.
EIGHT_BIT_CACHES = {"fp8": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2", "int8": "int8"}
_CACHE_ALIASES = {**_DTYPE_ALIASES, "fp8_e4m3": "fp8", "int8_per_token_head": "int8"}
_OTHER_LOADERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer")  # vLLM's ways to read the same files
_MAX_STEP_TOKENS = 2**17
MAX_ADAPTERS = 4096
MAX_ADAPTER_NAME = 256  # characters
PoolingMode = Literal["first", "last", "mean", "max"]


def _page_size(name: str, value: Any) -> int:
    """The size changes no answer, so those that vLLM's kernels have below 16 become 16."""
    size = checks.integer(name, value, 1, 1024)
    if size % 16 and 16 % size:
        raise ValueError(f"{name} must be a multiple of 16, not {value}")
    return max(size, 16)


def _context_length(name: str, value: Any) -> int | None:
    is_automatic = str(value).strip().lower() in ("auto", "-1")
    return None if is_automatic else size_between(2, INT32_MAX)(name, value)


def _step_tokens(name: str, value: Any) -> int:
    """It is an upper bound, so a step that is smaller than asked for still keeps to it."""
    return min(size_between(1, INT32_MAX)(name, value), _MAX_STEP_TOKENS)


def _hub_token(name: str, value: Any) -> str | bool | None:
    """The error never shows the value. The Hub's client would, if a header could not carry it."""
    if value in (True, False, "true", "false"):  # A config file gives them as text.
        return value in (True, "true")
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]*", value.strip()):
        raise ValueError(f"{name} must be printable ASCII with no spaces, or True for the token that is logged in")
    return value.strip() or None


def _generation_overrides(name: str, value: Any) -> dict[str, Any] | None:
    overrides = json_mapping(name, value)
    if unknown := [checks.shown(key) for key in overrides or () if key not in GENERATION_KEYS]:
        raise ValueError(f"{name} does not support {', '.join(unknown)}; its keys are: {', '.join(GENERATION_KEYS)}")
    return overrides


def _adapter_source(name: str, item: object) -> tuple[object, object]:
    """One of `lora_modules` as vLLM takes it: NAME=PATH, or a JSON object with a name and a path."""
    if isinstance(item, str) and item.lstrip().startswith("{"):
        with suppress(ValueError):
            item = json.loads(item)
    elif isinstance(item, str) and "=" in item:
        adapter, _, path = item.partition("=")
        return adapter, path
    if isinstance(item, Mapping) and {"name", "path"} <= item.keys() <= {"name", "path", "base_model_name"}:
        return item["name"], item["path"]
    raise ValueError(f"each of {name} must be NAME=PATH, or JSON with a name and a path, not {checks.shown(item)}")


def _adapter_sources(name: str, value: Any) -> dict[str, str] | None:
    listed = [value] if isinstance(value, str) else value
    pairs = value.items() if isinstance(value, Mapping) else None
    sources: dict[str, str] = {}
    for adapter, path in pairs or [
        _adapter_source(name, item) for item in checks.items(name, listed or [], MAX_ADAPTERS)
    ]:
        if checks.text(f"a name in {name}", adapter, MAX_ADAPTER_NAME) in sources:
            raise ValueError(f"{name} has two adapters named {checks.shown(adapter)}")
        sources[str(adapter)] = path_or_name(f"a path in {name}", path)
    return sources or None


def log_level(name: str, value: Any) -> str:
    levels = one_of("debug", "info", "warning", "error", "critical", trace="debug", warn="warning", fatal="critical")
    return levels(name, value.lower() if isinstance(value, str) else value)


@dataclass(frozen=True)
class EngineConfig(Settings):
    """The settings that `LLM` and the commands share, under vLLM's names wherever vLLM has them."""

    model: str = setting("", "a model's folder, GGUF file, or name on the Hugging Face Hub (NAME:Q4_K_M for GGUF)", str)
    tokenizer: str | None = setting(None, "a name or folder to take the tokenizer from, if not the model's", str)
    revision: str | None = setting(None, "the model's branch, tag or commit on the Hub", str)
    tokenizer_revision: str | None = setting(None, "the tokenizer's, if it is not the same", str)
    download_dir: str | None = setting(None, "where files from the Hub are cached; unset, Hugging Face's cache", str)
    hf_token: str | bool | None = setting(
        None, "a token for the Hub; unset, HF_TOKEN or the one that is logged in", str, _hub_token, is_secret=True
    )
    hf_overrides: Mapping[str, Any] | None = setting(None, "changes to the model's config.json, as JSON", json.loads)
    runner: str = setting(
        "auto",
        "generate, or pooling for embeddings and scores; auto follows the model's files",
        str,
        one_of("auto", "generate", "pooling"),
    )
    convert: str = setting(
        "auto", "embed takes embeddings from a model that generates", str, one_of("auto", "none", "embed")
    )
    pooler_config: Mapping[str, Any] | None = setting(
        None, 'how to pool, if not as the model says, as JSON: {"pooling_type": "MEAN"}', json.loads
    )
    language_model_only: bool = setting(False, "skip the image encoder's weights, and refuse images", bool)
    limit_mm_per_prompt: Mapping[str, int] | None = setting(
        None, f'the most images in a prompt, as JSON: {{"image": 4}}; unset, {MOST_IMAGES}', json.loads, modality_limits
    )
    mm_processor_kwargs: Mapping[str, Any] | None = setting(
        None, 'changes to how images are resized, as JSON: {"max_pixels": 1048576}', json.loads, processor_options
    )
    allowed_local_media_path: str | None = setting(
        None, "a folder whose images a request may name by file URL; unset, none", str, media_folder
    )
    allowed_media_domains: Sequence[str] | None = setting(
        None,
        "hosts whose images a request may name by URL, each as HOST or HOST:PORT; unset, none",
        list,
        media_domains,
    )
    dtype: str = setting(
        "auto",
        "bfloat16 or float32, for the weights; auto is bfloat16 on a GPU or for a 16-bit checkpoint",
        str,
        one_of("auto", "bfloat16", "float32", **_DTYPE_ALIASES),
    )
    kv_cache_dtype: str = setting(
        "auto",
        "int8, fp8 (fp8_e4m3) or fp8_e5m2 keeps keys and values in 8 bits; auto keeps them in the weights' dtype",
        str,
        one_of("auto", *EIGHT_BIT_CACHES, "bfloat16", "float32", **_CACHE_ALIASES),
    )
    quantization: str | None = setting(
        None,
        "int8, int4 or fp8 quantises the weights as they load; a quantised checkpoint is recognised without it",
        str,
        one_of("int8", "int4", "fp8", *_STORED_QUANTIZATIONS, **_QUANTIZATION_ALIASES),
    )
    load_format: str = setting(
        "auto",
        "auto, safetensors or gguf; dummy gives random weights",
        str,
        one_of("auto", "safetensors", "gguf", "dummy", **dict.fromkeys(_OTHER_LOADERS, "auto")),
    )
    generation_config: str = setting(
        "auto", "auto takes sampling defaults from generation_config.json; vllm does not", str, one_of("auto", "vllm")
    )
    override_generation_config: Mapping[str, Any] | None = setting(
        None,
        "sampling defaults over those, as JSON; its max_new_tokens also limits every answer",
        json.loads,
        _generation_overrides,
    )
    max_model_len: int | None = setting(
        None,
        "the most tokens in a prompt and its answer, such as 8k; unset or auto, the model's limit or what fits",
        str,
        _context_length,
    )
    max_num_seqs: int = setting(128, "the most sequences that run at once", int, between(1, 2**14))
    max_num_batched_tokens: int | None = setting(
        None,
        "the most tokens in one step; unset, 512 on a CPU (1024 for an encoder) and 4096 elsewhere",
        str,
        _step_tokens,
    )
    block_size: int = setting(16, "the tokens in a page of the KV pool, a multiple of 16", int, _page_size)
    kv_cache_tokens: int | None = setting(
        None,
        "the size of the KV pool; unset on a CPU, an eighth of the memory, up to 4 GiB",
        str,
        size_between(1, INT32_MAX),
    )
    kv_cache_memory_bytes: int | None = setting(
        None, "the whole cache's size on each device instead, such as 8G", str, size_between(1, checks.INT64_MAX)
    )
    gpu_memory_utilization: float = setting(
        0.9,
        "the share of JAX's accelerator memory that the engine may fill; a size for the cache overrules it",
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
        checked_speculation,
    )
    enable_lora: bool = setting(False, "make room for LoRA adapters; lora_modules does so too", bool)
    lora_modules: Mapping[str, str] | None = setting(
        None,
        "adapters that requests may name, each as NAME=PATH to a PEFT folder or on the Hub",
        list,
        _adapter_sources,
    )
    max_loras: int | None = setting(
        None,
        "the adapters that can run at once, while others wait; unset, 8 or what fits in 1 GiB",
        int,
        between(1, 256),
    )
    max_lora_rank: int | None = setting(
        None, "the largest rank of an adapter; unset, 16 or the largest in lora_modules", int, between(1, 1024)
    )
    async_scheduling: bool = setting(True, "launch each step before the last is read", bool)
    kernel_backend: str = setting(
        "auto", "cpu (native), gpu (Pallas), tpu, xla or auto", str, one_of("auto", "cpu", "gpu", "tpu", "xla")
    )
    batch_invariant: bool = setting(
        False, "make a request's bits independent of all others on a GPU, as they are on the native CPU kernels", bool
    )
    compilation_cache_dir: str | None = setting(None, "where JAX keeps compiled steps, for the whole process", str)
    log_level: str | None = setting(
        None, "debug, info, warning, error or critical; unset, VLLM_LOGGING_LEVEL or info", str, log_level
    )
    nnodes: int = setting(1, "the hosts that the model is divided over; each runs the same command", int)
    node_rank: int = setting(0, "this host's index among them; host 0 schedules and serves", int, between(0, INT32_MAX))
    master_addr: str = setting("127.0.0.1", "host 0's address, on a network that you trust", str)
    master_port: int = setting(29501, "host 0 listens for the others on this port and the next", int, between(1, 65534))
    detect_hosts: bool = setting(
        False, "have JAX find nnodes, node_rank and master_addr, on a TPU slice, Slurm, Open MPI or Kubernetes", bool
    )
    distributed_timeout_seconds: int = setting(600, "how long the hosts wait for each other to start", int)

    def __post_init__(self) -> None:
        asks_for_float16 = self.dtype in ("half", "float16")
        missing_drafter = unsupported_drafter(self.speculative_config)
        super().__post_init__()
        if self.kv_cache_tokens and self.kv_cache_memory_bytes:
            raise ValueError("kv_cache_tokens and kv_cache_memory_bytes both size the cache, so set only one")
        if self.node_rank >= self.nnodes:
            raise ValueError(f"node_rank {self.node_rank} must be less than nnodes, which is {self.nnodes}")
        if self.detect_hosts and (self.nnodes, self.master_addr) != (EngineConfig.nnodes, EngineConfig.master_addr):
            raise ValueError("detect_hosts finds nnodes, node_rank and master_addr, so leave them unset")
        if self.convert == "embed" and self.runner == "generate":
            raise ValueError("convert embed needs the runner pooling, not generate")
        if self.has_adapters:
            self.require_one_host("LoRA")
        if asks_for_float16:
            logger.warning("float16 is not supported, so the model runs in bfloat16, which has the same size")
        if missing_drafter:
            message = "Running without speculation, which changes no answer: %s is not a drafter of the methods %s"
            logger.warning(message, checks.shown(missing_drafter), " or ".join(DRAFT_METHODS))

    @property
    def spans_hosts(self) -> bool:
        return self.nnodes > 1 or self.detect_hosts

    @property
    def has_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @property
    def most_images(self) -> int:
        """In one prompt."""
        return (self.limit_mm_per_prompt or {}).get("image", MOST_IMAGES)

    @property
    def cache_quantization(self) -> str:
        """`kv_cache_dtype`, or "auto" if that only repeats `dtype`."""
        return self.kv_cache_dtype if self.kv_cache_dtype in EIGHT_BIT_CACHES else "auto"

    def require_one_host(self, feature: str) -> None:
        if self.spans_hosts:
            raise ValueError(f"{feature} is not supported for a model over several hosts")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "EngineConfig":
        """Also accepts vLLM's other settings, with values that change nothing. As in vLLM, None means unset."""
        own = {name: value for name, value in settings.items() if name in cls.names() and value is not None}
        others = (_foreign_problem(name, value) for name, value in settings.items() if name not in cls.names())
        if problems := [*filter(None, others), *cls.check_each(own)[1]]:
            raise ValueError(joined(problems))
        return cls(**own)


def _foreign_problem(name: str, value: object) -> str | None:
    if name in VLLM_SETTINGS:
        return VLLM_SETTINGS[name].problem(name, value)
    meant = likely_meant(name, [*EngineConfig.names(), *VLLM_SETTINGS])
    return f"the setting {name} is not supported" + (f"; is it {meant}?" if meant in EngineConfig.names() else "")
