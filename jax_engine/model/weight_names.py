"""The type of a family's table of weight names, which says what its checkpoints call the decoder's modules.

The table is only data. weights/naming.py and weights/assembly.py apply it, for loading and for updates alike.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Spelling:
    """One way in which a checkpoint may store one of the decoder's modules.

    `names` lists, with spaces between, the checkpoint's modules that hold its matrices. If there is one name for
    several matrices, they are joined along their outputs. Experts are stored one by one if the names contain
    {expert}, and are stacked otherwise.
    """

    names: str
    transposed: bool = False  # Each matrix is stored as [inputs, outputs].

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
    skipped: tuple[str, ...] = ()  # A tensor whose name ends in one of these is not a weight, and is never read.

    def spellings(self, path: str) -> list[Spelling]:
        if path in self.outer:
            return _as_spellings(self.outer[path])
        _, index, path_in_layer = path.split(".", 2)
        return [
            spelling.with_prefix(f"{prefix}.{index}.")
            for spelling in _as_spellings(self.layer[path_in_layer])
            for prefix in self.layer_prefixes
        ]

    def with_layer(self, changes: Table) -> "WeightNames":
        """A copy in which these rows are added to the layer's table, or replace rows of it."""
        return replace(self, layer={**self.layer, **changes})
