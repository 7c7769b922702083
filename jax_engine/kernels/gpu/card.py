"""What the kernels need to know of a GPU, and their tile sizes on it."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jax

TileSizes = TypeVar("TileSizes")

TILE_TABLE = Path(__file__).with_name("tiles.json")

# The most shared memory that one block may have, in KiB.
_SHARED_MEMORY = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227}


@cache
def tile_table() -> dict[str, dict[str, dict[str, int]]]:
    """The tile sizes, by a kernel's use and then by the card's generation. `benchmarks/gpu.py` tunes them."""
    table: dict[str, dict[str, dict[str, int]]] = json.loads(TILE_TABLE.read_text())
    return table


@dataclass(frozen=True)
class Card:
    """One model of GPU. Each override is (use, field, value), and replaces an entry in the tile table."""

    capability: tuple[int, int]
    multiprocessors: int
    overrides: tuple[tuple[str, str, int], ...] = ()

    @classmethod
    def of(cls, device: jax.Device) -> "Card":
        major, minor = map(int, device.compute_capability.split("."))
        return cls((major, minor), device.core_count)

    @property
    def generation(self) -> str:
        """The card's key in the tile table. Other cards count as sm_89, which has the least shared memory."""
        major, _ = self.capability
        return "sm_80" if self.capability == (8, 0) else {9: "sm_90", 10: "sm_100"}.get(major, "sm_89")

    @property
    def shared_memory_bytes(self) -> int:
        return _SHARED_MEMORY[self.generation] * 1024

    @property
    def has_tma(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def has_wgmma(self) -> bool:
        return self.generation == "sm_90"

    def tiles(self, kind: type[TileSizes], use: str) -> TileSizes:
        overridden = {field: value for its_use, field, value in self.overrides if its_use == use}
        return kind(**tile_table()[use][self.generation] | overridden)

    def with_tiles(self, use: str, **fields: Any) -> "Card":
        return replace(self, overrides=(*self.overrides, *((use, *field) for field in fields.items())))
