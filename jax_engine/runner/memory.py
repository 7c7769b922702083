"""Divides the cache's memory among its groups, which also decides the longest sequence.

`kv_cache_tokens` is the size of the full group. The window and recurrent groups grow with the number of sequences and
not with their length. They get what `max_num_seqs` sequences can use, but by default at most half of the budget, so
that many short sequences and a few long ones each have at least half of the room that would suit them best.

Giving pages back must never cost a model capacity. So where an undivided pool, in which the window layers keep every
page, would fit, the groups hold as long a sequence and as many sequences as that pool would.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from jax_engine.core.config import EngineConfig
from jax_engine.core.limits import GroupSizes, pages_behind, smallest_groups
from jax_engine.core.speculative_config import SpeculativeConfig
from jax_engine.kernels.cpu.allowance import usable_memory

TOKEN_BYTES = 4  # Each page of the full group holds its tokens' ids, even if no layer is in that group.
_GIB = 2**30
_SHORTEST_DEFAULT = 1024  # tokens. A default pool any smaller would start an engine that is of no use.
_POOL_BITS = 7  # Rounding a pool's pages down to this many leading bits gives up less than a 64th of them.
_SHORT_SEQUENCE = 64  # tokens. No group provides for more sequences than the full one holds at this length.
_SLOTS_PER_SEQUENCE = 3  # its state, and the snapshots or the second state that it may need
_SPARE_SNAPSHOTS = 4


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
    """The bytes that the engine needs on one device: for the weights, for each page or slot, and for a step."""

    weights: int
    page: int  # of the full group
    step: int = 0
    window_page: int = 0
    state_slot: int = 0
    window: int = 0  # in tokens, as in `Limits`

    def bytes_of(self, groups: GroupSizes) -> int:
        return groups.window_pages * self.window_page + groups.state_slots * self.state_slot


class CacheSizes(NamedTuple):
    """Values for the fields of `Limits` that have these names."""

    pages: int
    max_model_len: int
    window_pages: int = 0
    state_slots: int = 0


def step_tokens(config: EngineConfig, on_cpu: bool, whole_prompt: int = 0) -> int:
    """`whole_prompt` is the longest prompt of a model that cannot take one in chunks."""
    if config.max_num_batched_tokens and config.max_num_batched_tokens < whole_prompt:
        raise ValueError(
            f"max_num_batched_tokens {config.max_num_batched_tokens} is less than max_model_len {whole_prompt}, but "
            "this model reads a whole text in one step; raise the first or lower the second"
        )
    on_a_cpu = 1024 if whole_prompt else 512  # Such a model has no decoding requests for a long step to delay.
    return config.max_num_batched_tokens or max(on_a_cpu if on_cpu else 4096, whole_prompt)


def _too_large(config: EngineConfig, memory: Memory, needs: MemoryNeeds, pages: int, groups: GroupSizes) -> ValueError:
    if config.kv_cache_memory_bytes:
        needed = (pages + 1) * needs.page + needs.bytes_of(groups) + needs.window_page + needs.state_slot
        return ValueError(
            f"kv_cache_memory_bytes {config.kv_cache_memory_bytes} is less than the {needed} that a sequence of "
            f"{pages * config.block_size} tokens needs; raise it, or lower max_model_len or max_num_batched_tokens"
        )
    parts = {
        "of weights": needs.weights,
        f"for a KV pool of {pages * config.block_size} tokens": pages * needs.page,
        "for one sequence's windows and recurrent states": needs.bytes_of(groups),
        "for the step": needs.step,
        "already in use": memory.taken,
    }
    remedies = ["lower kv_cache_tokens or max_model_len"]
    if needs.step > 0 or groups.window_pages:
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
    shortest = config.block_size if config.kv_cache_memory_bytes else _SHORTEST_DEFAULT
    tokens = config.kv_cache_tokens or config.max_model_len or min(model_length, shortest)
    return -(-tokens // config.block_size)


def _fixed_bytes(needs: MemoryNeeds, memory: Memory) -> int:
    """The bytes of everything but the usable pages and slots. That includes each group's null one."""
    return memory.taken + needs.weights + needs.step + needs.page + needs.window_page + needs.state_slot


def _budget(config: EngineConfig, needs: MemoryNeeds, memory: Memory) -> float:
    """The bytes that all the groups together take, unless `kv_cache_tokens` or `max_model_len` asks for more."""
    if config.kv_cache_memory_bytes:  # `_within_cache_bytes` has cut the memory to that.
        return memory.total - _fixed_bytes(needs, memory)
    if memory.kind == "cpu":
        return min(memory.total // 8, 4 * _GIB)
    return memory.total * config.gpu_memory_utilization - _fixed_bytes(needs, memory)


def _rounded(count: int, memory: Memory) -> int:
    """A pool's size is a part of every program. Rounding it lets JAX's cache hit with a few more bytes in use."""
    dropped = 0 if memory.kind == "cpu" else max(count.bit_length() - _POOL_BITS, 0)
    return count >> dropped << dropped


def _smallest(config: EngineConfig, length: int, needs: MemoryNeeds, memory: Memory) -> GroupSizes:
    """The groups with which one sequence of this length can finish."""
    tokens = step_tokens(config, memory.kind == "cpu")
    groups = smallest_groups(length, needs.window, config.block_size, tokens, config.async_scheduling)
    return groups if needs.state_slot else groups._replace(state_slots=0)


def _undivided_pages(config: EngineConfig, needs: MemoryNeeds, memory: Memory) -> int:
    """The pages that the default budget would hold if the window layers kept every page."""
    return _rounded(int(_budget(config, needs, memory)) // (needs.page + needs.window_page), memory)


def _windows_in_use(config: EngineConfig, pages: int, smallest: GroupSizes, needs: MemoryNeeds) -> GroupSizes:
    """The smallest groups that run as many sequences as an undivided pool of this size does."""
    if not needs.window:
        return smallest
    per_sequence = pages_behind(needs.window, config.block_size) + 2  # with the page being written, and one of headroom
    in_use = min(smallest.window_pages + (config.max_num_seqs - 1) * per_sequence, pages)
    return smallest._replace(window_pages=max(in_use, smallest.window_pages))


def _largest(config: EngineConfig, pages: int, smallest: GroupSizes, needs: MemoryNeeds) -> GroupSizes:
    """The most that is of use beside a full group of this size: enough for every sequence, and for the prefix cache."""
    sequences = max(min(config.max_num_seqs, pages * config.block_size // _SHORT_SEQUENCE), 1)
    window_pages = state_slots = 0
    if needs.window:
        two_windows = 2 * (pages_behind(needs.window, config.block_size) + 1)  # one in use, and one that is cached
        window_pages = max(min(smallest.window_pages + (sequences - 1) * two_windows, pages), smallest.window_pages)
    if needs.state_slot:
        state_slots = smallest.state_slots + _SPARE_SNAPSHOTS + (sequences - 1) * _SLOTS_PER_SEQUENCE
        if config.speculative_config is not None:  # Drafts take a slot each, out of half of the spare ones.
            state_slots += 2 * sequences * (SpeculativeConfig(**config.speculative_config).num_speculative_tokens + 1)
    return GroupSizes(window_pages, state_slots)


def _default_pages(config: EngineConfig, length: int, needs: MemoryNeeds, memory: Memory) -> int:
    if math.isinf(memory.total):
        raise ValueError(
            f"JAX does not report how much memory it may use on the {memory.kind}, so the KV pool cannot be sized; "
            "set kv_cache_tokens, or unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    budget = int(_budget(config, needs, memory))
    smallest = _smallest(config, length, needs, memory)
    undivided_pages = _undivided_pages(config, needs, memory)
    largest = _largest(config, undivided_pages, smallest, needs)
    holds_only_ids = needs.page == TOKEN_BYTES * config.block_size  # Such pages take next to nothing from the windows.
    least = smallest if holds_only_ids else _windows_in_use(config, undivided_pages, smallest, needs)
    for_groups = max(needs.bytes_of(least), min(needs.bytes_of(largest), budget // 2))
    pages = _rounded((budget - for_groups) // needs.page, memory)
    if not needs.state_slot:
        pages = max(pages, undivided_pages)
    # Pages beyond these serve only the prefix cache, which is worth an accelerator's spare memory but not a host's.
    fillable = -(-length // config.block_size) * config.max_num_seqs
    if memory.kind == "cpu" and not config.kv_cache_memory_bytes:
        return min(pages, fillable)
    if holds_only_ids:
        return min(pages, max(fillable, undivided_pages if needs.window else 0))
    return pages


def _other_groups(config: EngineConfig, pages: int, length: int, needs: MemoryNeeds, memory: Memory) -> GroupSizes:
    """The window and recurrent groups, in the room that the full group leaves."""
    unused = memory.total - _fixed_bytes(needs, memory) - pages * needs.page
    smallest = _smallest(config, length, needs, memory)
    largest = _largest(config, pages, smallest, needs)
    undivided_pages = pages
    if not config.kv_cache_tokens:
        undivided_pages = min(pages, max(_fewest_pages(config, length), _undivided_pages(config, needs, memory)))
    if needs.bytes_of(smallest._replace(window_pages=undivided_pages)) <= unused:
        smallest = _windows_in_use(config, undivided_pages, smallest, needs)
        largest = largest._replace(window_pages=max(largest.window_pages, smallest.window_pages))
    room = _budget(config, needs, memory) - pages * needs.page
    if config.kv_cache_tokens:  # It may be far above the default, and the other groups then grow with it.
        room = max(room, min(pages * max(needs.page, needs.window_page), unused / 2))
    elif memory.kind == "cpu" and needs.state_slot:  # They keep their share even if max_model_len takes the budget.
        room = max(room, min(_budget(config, needs, memory), unused) / 2)
    elif memory.kind != "cpu" and needs.window:  # The prefix cache can use any room that is left.
        largest = largest._replace(window_pages=max(largest.window_pages, pages))
    if smallest == largest or room >= needs.bytes_of(largest):
        return largest
    fraction = max(room - needs.bytes_of(smallest), 0) / (needs.bytes_of(largest) - needs.bytes_of(smallest))
    ranges = zip(smallest, largest, strict=True)
    return GroupSizes._make(least + _rounded(int(fraction * (most - least)), memory) for least, most in ranges)


def _within_cache_bytes(config: EngineConfig, needs: MemoryNeeds, memory: Memory) -> Memory:
    """The memory as if it had room for exactly `kv_cache_memory_bytes` of cache, if that is set."""
    if not config.kv_cache_memory_bytes:
        return memory
    others = memory.taken + needs.weights + needs.step
    if others + config.kv_cache_memory_bytes > memory.total:
        raise ValueError(
            f"kv_cache_memory_bytes {config.kv_cache_memory_bytes} does not fit in the {memory.total / _GIB:.2f} GiB "
            f"of each device ({memory.kind}), beside the {others / _GIB:.2f} GiB that the weights and the rest take"
        )
    return replace(memory, total=others + config.kv_cache_memory_bytes)


def spare_bytes(config: EngineConfig, model_length: int, needs: MemoryNeeds, memory: Memory) -> float:
    """What is left beside the smallest cache that the settings allow."""
    if config.kv_cache_memory_bytes:
        return memory.total - _within_cache_bytes(config, needs, memory).total
    pages = _fewest_pages(config, model_length)
    groups = _smallest(config, pages * config.block_size, needs, memory)
    return memory.total - _fixed_bytes(needs, memory) - pages * needs.page - needs.bytes_of(groups)


def size_cache(config: EngineConfig, model_length: int, needs: MemoryNeeds, memory: Memory) -> CacheSizes:
    """A sequence of the `max_model_len` that this returns always fits in the cache alone."""
    length = config.max_model_len or model_length
    if length > model_length:
        raise ValueError(f"max_model_len {length} is more than the model's max_position_embeddings, {model_length}")
    memory = _within_cache_bytes(config, needs, memory)
    pages = _fewest_pages(config, model_length)
    if not config.kv_cache_tokens:
        pages = max(pages, _default_pages(config, length, needs, memory))
    fitting_length = min(length, pages * config.block_size)
    groups = _other_groups(config, pages, fitting_length, needs, memory)
    if _fixed_bytes(needs, memory) + pages * needs.page + needs.bytes_of(groups) > memory.total:
        raise _too_large(config, memory, needs, pages, groups)
    if config.max_model_len and fitting_length < length:
        raise ValueError(f"max_model_len {length} does not fit in kv_cache_tokens {config.kv_cache_tokens}")
    return CacheSizes(pages, fitting_length, *groups)
