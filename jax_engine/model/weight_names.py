"""The type of a family's table of weight names, which says what its checkpoints call the decoder's modules.

The table is only data. weights/naming.py and weights/assembly.py apply it, for loading and for updates alike.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple


class HeadRows(NamedTuple):
    """The rows from `start` to `stop`, among the `total` that each head has in a stored matrix."""

    start: int
    stop: int
    total: int


@dataclass(frozen=True)
class Spelling:
    """One way in which a checkpoint may store one of the decoder's modules.

    `names` lists, with spaces between, the checkpoint's modules that hold its matrices or arrays. If there is one name
    for several matrices, they are joined along their outputs. A layer with fewer matrices uses only the first names.
    Experts are stored one by one if the names contain {expert}, and are stacked otherwise.
    """

    names: str
    transposed: bool = False  # Each matrix is stored as [inputs, outputs].
    counts: tuple[int, ...] = ()  # how many matrices each name holds, if there are several names and some hold several
    # Joined matrices take turns, once for each head of the module's first matrix, or for each row if it has no heads.
    interleaved: bool = False
    middle_axis: bool = False  # Each weight is stored as [channels, 1, taps], as a depthwise convolution's is.
    bare: bool = False  # The names are those of the tensors themselves, which do not end in ".weight".
    # The module is a stack with a matrix for each head, cut from one stored matrix whose other rows other modules take.
    head_rows: HeadRows | None = None
    stored_as: tuple[int, ...] | None = None  # Each weight has its values in the same order, but in this shape.

    @property
    def modules(self) -> list[str]:
        return self.names.split()

    def with_prefix(self, prefix: str) -> "Spelling":
        return replace(self, names=" ".join(prefix + name for name in self.modules))


# Maps a module's path in the decoder to its spellings. A string stands for a `Spelling` with no options.
Table = Mapping[str, Sequence[str | Spelling]]


def _as_spellings(row: Sequence[str | Spelling]) -> list[Spelling]:
    return [Spelling(item) if isinstance(item, str) else item for item in row]


@dataclass(frozen=True)
class WeightNames:
    """A family's names for the decoder's modules. Loading takes the first spelling that the checkpoint has."""

    outer: Table  # the modules outside the layers
    layer_prefixes: Sequence[str]  # what may come before a layer's number
    layer: Table  # Its paths and names are relative to one layer.
    skipped: tuple[str, ...] = ()  # A tensor is never read if one of these regular expressions is found in its name.
    # Where the first spelling is not the one that transformers saves, or not the one of its own modules, these regular
    # expressions are found in the right one.
    saved_as: tuple[str, ...] = ()
    held_as: tuple[str, ...] = ()

    def best_spelling(self, path: str, patterns: Sequence[str]) -> Spelling:
        """The first spelling in which most of the regular expressions are found."""
        return max(self.spellings(path), key=lambda each: sum(bool(re.search(part, each.names)) for part in patterns))

    def spellings(self, path: str) -> list[Spelling]:
        if path in self.outer:
            return _as_spellings(self.outer[path])
        _, index, path_in_layer = path.split(".", 2)
        return [
            spelling.with_prefix(f"{prefix}.{index}.")
            for spelling in _as_spellings(self.layer[path_in_layer])
            for prefix in self.layer_prefixes
        ]

    def is_skipped(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self.skipped)

    def with_layer(self, changes: Table) -> "WeightNames":
        """A copy in which these rows are added to the layer's table, or replace rows of it."""
        return replace(self, layer={**self.layer, **changes})

    def skipping(self, *patterns: str) -> "WeightNames":
        return replace(self, skipped=(*self.skipped, *patterns))

    def with_headless_names(self) -> "WeightNames":
        """A copy that also accepts the names of a model that was saved without its head, which lack "model."."""

        def outer_row(row: list[Spelling]) -> list[Spelling]:
            headless = [replace(spelling, names=spelling.names.removeprefix("model.")) for spelling in row]
            return list(dict.fromkeys(row + headless))

        headless_prefixes = [prefix.removeprefix("model.") for prefix in self.layer_prefixes]
        return replace(
            self,
            outer={path: outer_row(_as_spellings(row)) for path, row in self.outer.items()},
            layer_prefixes=list(dict.fromkeys([*self.layer_prefixes, *headless_prefixes])),
        )

    def with_prefixes(self, prefixes: Sequence[tuple[str, str]]) -> "WeightNames":
        """A copy that also accepts, and prefers, each name with the start `old` replaced, for each (old, new)."""

        def moved(name: str) -> list[str]:
            applicable = [(old, new) for old, new in prefixes if name.startswith(old) and not name.startswith(new)]
            return [new + name.removeprefix(old) for old, new in applicable]

        def outer_row(row: list[Spelling]) -> list[Spelling]:
            added = [
                replace(spelling, names=" ".join(names))
                for spelling in row
                for names in zip(*map(moved, spelling.modules), strict=True)
            ]
            return list(dict.fromkeys(added + row))

        added_prefixes = [name for prefix in self.layer_prefixes for name in moved(prefix)]
        return replace(
            self,
            outer={path: outer_row(_as_spellings(row)) for path, row in self.outer.items()},
            layer_prefixes=list(dict.fromkeys([*added_prefixes, *self.layer_prefixes])),
        )
