"""What the kernels need to know of a GPU, and their tile sizes on it."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jax

Tiles = TypeVar("Tiles")

TILE_TABLE = Path(__file__).with_name("tiles.json")

# The most shared memory that one block may have, in KiB.
_SHARED_MEMORY = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227}


@cache
def tile_table() -> dict[str, dict[str, dict[str, int]]]:
    """For each use of a kernel, and each generation of card, the fields of its tiles. `benchmarks/gpu.py` tunes it."""
    table: dict[str, dict[str, dict[str, int]]] = json.loads(TILE_TABLE.read_text())
    return table


@dataclass(frozen=True)
class Card:
    """`overrides` are (use, field, value), and take the place of entries in the tile table."""

    capability: tuple[int, int]
    multiprocessors: int
    overrides: tuple[tuple[str, str, int], ...] = ()

    @classmethod
    def of(cls, device: jax.Device) -> "Card":
        major, minor = map(int, device.compute_capability.split("."))
        return cls((major, minor), device.core_count)

    @property
    def generation(self) -> str:
        """Its column of the tile table. Any card but the data centres' has an L4's little shared memory."""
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

    def tiles(self, kind: type[Tiles], use: str) -> Tiles:
        overridden = {field: value for its_use, field, value in self.overrides if its_use == use}
        return kind(**tile_table()[use][self.generation] | overridden)

    def with_tiles(self, use: str, **fields: Any) -> "Card":
        return replace(self, overrides=(*self.overrides, *((use, *field) for field in fields.items())))
