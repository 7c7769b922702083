"""What a job asks about each row, and the columns that the answer fills."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jax_engine.api.instance import ModelInstance
from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.serve.batch.tables.cells import Cells, Kind, listed


class Answer(NamedTuple):
    """One row's result. A row that failed keeps whatever cells it has."""

    cells: Cells  # by the names in `Task.kinds`; one that is left out is null
    error: str | None = None
    field: str | None = None  # the column or option at fault, if one is
    prompt_tokens: int = 0
    update: Update | None = None  # if it reached the engine


class Task(ABC):
    """Making one needs no weights, and raises ValueError if the options, the model and the columns do not agree."""

    needed: list[str]  # the columns that it reads
    kinds: dict[str, Kind]  # of the columns that it fills

    @abstractmethod
    def start(self, instance: ModelInstance, date: str | None) -> None:
        """Raises for an option that would fail every row. `date` is what a chat template takes for today."""

    @abstractmethod
    def request(self, row: Cells, seed: int) -> Request:
        """Raises InvalidRequestError for a row that cannot be asked. `seed` serves a row that has none."""

    @abstractmethod
    def answer(self, update: Update) -> Answer:
        """`update` is a whole choice that the engine did not fail."""


def check_unused(added: Iterable[str], columns: Collection[str], prefix_option: str) -> None:
    """`added` are the columns that a job would write."""
    if taken := [name for name in added if name in columns]:
        raise ValueError(
            f"the table already has the column {listed(taken)}, which the job would write; "
            f"give the new columns a prefix with {prefix_option}"
        )
