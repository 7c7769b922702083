"""Sizes the KV pool, and with it the longest sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jax_engine.core.config import EngineConfig
from jax_engine.kernels.cpu.allowance import usable_memory

_GIB = 2**30
_SHORTEST_DEFAULT = 1024  # tokens. A default pool any smaller would start an engine that is of no use.


@dataclass(frozen=True)
class Memory:
    """One device's bytes. Of several devices, it is the one with the least room."""

    kind: str
    total: int
    taken: int  # by arrays that are not the engine's

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "Memory":
        if devices[0].platform == "cpu":
            return cls("cpu", usable_memory() // len(devices), 0)
        each = [(device.device_kind, device.memory_stats()) for device in devices]
        memories = [cls(kind, stats["bytes_limit"], stats["bytes_in_use"]) for kind, stats in each]
        return min(memories, key=lambda memory: memory.total - memory.taken)


@dataclass(frozen=True)
class Needs:
    """Bytes on one device."""

    weights: int
    page: int
    step: int = 0


def _too_large(config: EngineConfig, memory: Memory, needs: Needs, pages: int) -> ValueError:
    parts = {
        "of weights": needs.weights,
        f"for a KV pool of {pages * config.block_size} tokens": pages * needs.page,
        "for the step": needs.step,
        "already in use": memory.taken,
    }
    remedies = ["lower kv_cache_tokens or max_model_len"]
    remedies += ["lower max_num_batched_tokens or max_num_seqs"] * (needs.step > 0)
    remedies += ["set quantization"] * (config.quantization in (None, "int8"))
    if memory.kind != "cpu":
        remedies += ["raise tensor_parallel_size", "give JAX more of a GPU with XLA_PYTHON_CLIENT_MEM_FRACTION"]
    wanted = ", ".join(f"{size / _GIB:.2f} GiB {what}" for what, size in parts.items() if size)
    return ValueError(
        f"{wanted} do not fit in the {memory.total / _GIB:.2f} GiB of each device ({memory.kind}); "
        f"{', '.join(remedies)}, or choose a smaller model"
    )


def size_pool(config: EngineConfig, model_length: int, needs: Needs, memory: Memory) -> tuple[int, int]:
    """Returns the pages and max_model_len. A sequence of that length always fits in the pool alone."""
    length, page_size = config.max_model_len or model_length, config.block_size
    if length > model_length:
        raise ValueError(f"max_model_len {length} is more than the model's max_position_embeddings, {model_length}")
    needed, spent = -(-length // page_size), memory.taken + needs.weights + needs.step + needs.page  # The null page.
    share = int(memory.total * config.gpu_memory_utilization) - spent
    default = (min(memory.total // 8, 4 * _GIB) if memory.kind == "cpu" else share) // needs.page
    if config.kv_cache_tokens:
        pages = -(-config.kv_cache_tokens // page_size)
    else:
        pages = max(
            min(default, needed * config.max_num_seqs) if memory.kind == "cpu" else default,
            -(-min(length, config.max_model_len or _SHORTEST_DEFAULT) // page_size),
        )
    if spent + pages * needs.page > memory.total:
        raise _too_large(config, memory, needs, pages)
    if pages >= needed:
        return pages, length
    if config.max_model_len:
        raise ValueError(f"max_model_len {length} does not fit in kv_cache_tokens {config.kv_cache_tokens}")
    return pages, pages * page_size
