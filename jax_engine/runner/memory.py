"""Sizes the KV pool, and with it the longest sequence."""

import logging

import jax
import psutil

from jax_engine.core.config import EngineConfig

logger = logging.getLogger(__name__)

_GIB = 2**30
_SHORTEST_DEFAULT = 1024  # tokens. A default pool any smaller would start an engine that is of no use.
_STEP_RESERVE = 2 * _GIB  # Left free on an accelerator, for the step's own temporaries.


def _pool_bytes(config: EngineConfig, device: jax.Device, weight_bytes: int) -> tuple[int, int]:
    """What the pool takes by default and the most that it could take, on one device."""
    if device.platform == "cpu":
        total = psutil.virtual_memory().total // config.tensor_parallel_size
        return min(total // 8, 4 * _GIB), total - weight_bytes
    total = device.memory_stats()["bytes_limit"]
    return int(total * config.gpu_memory_utilization) - weight_bytes - _STEP_RESERVE, total - weight_bytes


def size_pool(
    config: EngineConfig, model_length: int, page_bytes: int, weight_bytes: int, device: jax.Device
) -> tuple[int, int]:
    """Returns the pages and max_model_len. A sequence of that length always fits in the pool alone."""
    length, page_size = config.max_model_len or model_length, config.block_size
    if length > model_length:
        raise ValueError(f"max_model_len {length} is more than the model's max_position_embeddings, {model_length}")
    needed = -(-length // page_size)
    default, most = (size // page_bytes for size in _pool_bytes(config, device, weight_bytes))
    if config.kv_cache_tokens:
        pages = -(-config.kv_cache_tokens // page_size)
    else:
        pages = max(
            min(default, needed * config.max_num_seqs),
            -(-min(length, config.max_model_len or _SHORTEST_DEFAULT) // page_size),
        )
    if pages > most:
        raise ValueError(
            f"{weight_bytes / _GIB:.2f} GiB of weights and a KV pool of {pages * page_size} tokens "
            f"({pages * page_bytes / _GIB:.2f} GiB) do not fit in the memory of {device}; "
            "lower kv_cache_tokens or max_model_len, set quantization, or choose a smaller model"
            + ("" if device.platform == "cpu" else "; XLA_PYTHON_CLIENT_MEM_FRACTION gives JAX more of a GPU")
        )
    if pages >= needed:
        return pages, length
    if config.max_model_len:
        raise ValueError(f"max_model_len {length} does not fit in kv_cache_tokens {config.kv_cache_tokens}")
    logger.warning(
        "max_model_len is %d, not the model's %d, to fit the KV pool. Set max_model_len or kv_cache_tokens for more.",
        pages * page_size,
        length,
    )
    return pages, pages * page_size
