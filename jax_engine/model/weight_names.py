"""The type of a family's table of weight names, which says what its checkpoints call the decoder's modules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class WeightNames:
    """Maps each module's path in the decoder to its spellings. Those in `layer` are relative to one layer.

    A spelling lists, with spaces between, the stored modules that hold its matrices. If it has one name for several
    matrices, they are stored end to end. Experts are stored one by one if it has {expert}, and stacked otherwise.
    """

    outer: Mapping[str, list[str]]
    layer_prefixes: list[str]
    layer: Mapping[str, list[str]]
    transposed: bool = False  # A layer's matrices are stored as [inputs, outputs].
    skipped: tuple[str, ...] = ()  # A tensor whose name ends in one of these is not a weight, and is never read.

    def spellings(self, path: str) -> list[list[str]]:
        if path in self.outer:
            return [spelling.split() for spelling in self.outer[path]]
        _, index, inner = path.split(".", 2)
        prefixes = [f"{prefix}.{index}." for prefix in self.layer_prefixes]
        return [[prefix + name for name in spelling.split()] for spelling in self.layer[inner] for prefix in prefixes]

    def with_layer(self, changes: Mapping[str, list[str]]) -> "WeightNames":
        return replace(self, layer={**self.layer, **changes})
