"""Sizes the KV pool, and with it the longest sequence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jax_engine.core.config import EngineConfig
from jax_engine.kernels.cpu.allowance import usable_memory

_GIB = 2**30
_SHORTEST_DEFAULT = 1024  # tokens. A default pool any smaller would start an engine that is of no use.
_POOL_BITS = 7  # Rounding a pool's pages down to this many leading bits gives up less than a 64th of them.


def _live_bytes(device: jax.Device) -> int:
    arrays = (array for array in jax.live_arrays(device.client.platform) if device in array.sharding.device_set)
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


@dataclass(frozen=True)
class Memory:
    """One device's memory, in bytes. For several devices, it is that of the one with the least room."""

    kind: str  # "cpu", or the accelerator's name
    total: float  # infinite if JAX does not report it
    taken: int  # by arrays that are not the engine's

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "Memory":
        if devices[0].platform == "cpu":
            return cls("cpu", usable_memory() // len(devices), 0)
        return min(map(cls._of_accelerator, devices), key=lambda memory: memory.total - memory.taken)

    @classmethod
    def _of_accelerator(cls, device: jax.Device) -> "Memory":
        """Some of JAX's allocators keep no statistics, and others keep only a few."""
        stats = device.memory_stats() or {}
        total = stats["bytes_limit"] if stats.get("bytes_limit", 0) > 0 else math.inf
        taken = stats["bytes_in_use"] if "bytes_in_use" in stats else _live_bytes(device)
        return cls(device.device_kind, total, taken)


@dataclass(frozen=True)
class MemoryNeeds:
    """The bytes that the engine needs on one device: for the weights, for each page of the pool, and for a step."""

    weights: int
    page: int
    step: int = 0


def _too_large(config: EngineConfig, memory: Memory, needs: MemoryNeeds, pages: int) -> ValueError:
    parts = {
        "of weights": needs.weights,
        f"for a KV pool of {pages * config.block_size} tokens": pages * needs.page,
        "for the step": needs.step,
        "already in use": memory.taken,
    }
    remedies = ["lower kv_cache_tokens or max_model_len"]
    if needs.step > 0:
        remedies.append("lower max_num_batched_tokens or max_num_seqs")
    if config.quantization in (None, "int8"):
        remedies.append("set quantization")
    if memory.kind != "cpu":
        remedies += ["raise tensor_parallel_size", "give JAX more of a GPU with XLA_PYTHON_CLIENT_MEM_FRACTION"]
    wanted = ", ".join(f"{size / _GIB:.2f} GiB {what}" for what, size in parts.items() if size)
    return ValueError(
        f"{wanted} do not fit in the {memory.total / _GIB:.2f} GiB of each device ({memory.kind}); "
        f"{', '.join(remedies)}, or choose a smaller model"
    )


def _fewest_pages(config: EngineConfig, model_length: int) -> int:
    tokens = config.kv_cache_tokens or config.max_model_len or min(model_length, _SHORTEST_DEFAULT)
    return -(-tokens // config.block_size)


def _fixed_bytes(needs: MemoryNeeds, memory: Memory) -> int:
    """The bytes of everything but the pool's usable pages. That includes the null page."""
    return memory.taken + needs.weights + needs.step + needs.page


def _default_pages(config: EngineConfig, pages_per_sequence: int, needs: MemoryNeeds, memory: Memory) -> int:
    if memory.kind == "cpu":
        pool_bytes = min(int(memory.total) // 8, 4 * _GIB)
        return min(pool_bytes // needs.page, pages_per_sequence * config.max_num_seqs)
    if math.isinf(memory.total):
        raise ValueError(
            f"JAX does not report how much memory it may use on the {memory.kind}, so the KV pool cannot be sized; "
            "set kv_cache_tokens, or unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    pages = (int(memory.total * config.gpu_memory_utilization) - _fixed_bytes(needs, memory)) // needs.page
    # The pool's size is a part of every program. It is rounded so that a few more bytes in use do not miss JAX's cache.
    dropped = max(pages.bit_length() - _POOL_BITS, 0)
    return pages >> dropped << dropped


def spare_bytes(config: EngineConfig, model_length: int, needs: MemoryNeeds, memory: Memory) -> float:
    """What is left beside the smallest pool that the settings allow."""
    return memory.total - _fixed_bytes(needs, memory) - _fewest_pages(config, model_length) * needs.page


def size_pool(config: EngineConfig, model_length: int, needs: MemoryNeeds, memory: Memory) -> tuple[int, int]:
    """Returns the pages and max_model_len. A sequence of that length always fits in the pool alone."""
    length = config.max_model_len or model_length
    page_size = config.block_size
    if length > model_length:
        raise ValueError(f"max_model_len {length} is more than the model's max_position_embeddings, {model_length}")
    needed = -(-length // page_size)
    pages = _fewest_pages(config, model_length)
    if not config.kv_cache_tokens:
        pages = max(pages, _default_pages(config, needed, needs, memory))
    if _fixed_bytes(needs, memory) + pages * needs.page > memory.total:
        raise _too_large(config, memory, needs, pages)
    if pages >= needed:
        return pages, length
    if config.max_model_len:
        raise ValueError(f"max_model_len {length} does not fit in kv_cache_tokens {config.kv_cache_tokens}")
    return pages, pages * page_size
