"""Reads what the safetensors library keeps to itself: where each tensor lies, and which one makes a file invalid."""

import json
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

_LONGEST_HEADER = 100_000_000  # the library's limit


def _read_header(file: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry by its name, and the place in the file from which their offsets count."""
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        if length > min(_LONGEST_HEADER, file.stat().st_size - 8):
            raise ValueError(f"{file} cannot hold its header")
        entries = json.loads(opened.read(length))
    return {name: entry for name, entry in entries.items() if name != "__metadata__"}, 8 + length


def tensor_offsets(file: Path) -> dict[str, int]:
    """Where each tensor starts, in a file that the library has checked."""
    entries, start = _read_header(file)
    return {name: start + entry["data_offsets"][0] for name, entry in entries.items()}


def damaged_tensor(file: Path) -> str | None:
    """Says what is wrong with the first bad tensor of a file that the library refused, if one tensor is to blame."""
    with suppress(ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError):
        entries, start = _read_header(file)
        size = file.stat().st_size
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            first, end = map(int, entry["data_offsets"])
            if start + end > size:
                return f"the tensor {name[:200]!r} ends at byte {start + end}, but the file has {size}"
            # A type's name holds its bits, as BF16 and F8_E4M3 do.
            bits = int(entry["dtype"].partition("_")[0].lstrip("BCFIOLU") or 8)
            if prod(map(int, entry["shape"][:64])) * bits != (end - first) * 8:
                return f"the tensor {name[:200]!r} has {end - first} bytes, which cannot hold {entry['shape']!r:.200}"
    return None
