"""What the readers of all formats have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from typing import ClassVar

from jax_engine.serve.batch.input import InputFile
from jax_engine.serve.batch.tables.cells import Cells, Kind, listed

MAX_COLUMNS = 2**16


class Table(ABC):
    """An input table. Opening it reads all of it, so that a fault anywhere is found before the model is loaded."""

    unit: ClassVar[str] = "line"  # what a row's number counts
    columns: dict[str, Kind]
    count: int

    def __init__(self, input: InputFile) -> None:
        self.input = input
        self.path = input.path

    @abstractmethod
    def rows(self, needed: Collection[str] | None = None) -> Iterator[tuple[int, Cells]]:
        """Each row's number and cells, from the start. A reader may leave out the columns that are not `needed`."""

    def _check_names(self, names: Collection[str]) -> None:
        if len(names) > MAX_COLUMNS:
            raise ValueError(f"{self.path} has more than {MAX_COLUMNS} columns")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"{self.path} has several columns named {listed(repeated)}; give each a name of its own")
