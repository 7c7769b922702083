"""Proves that what is written for one branch of a oneOf satisfies no other branch, as oneOf demands."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax_engine.text.grammar.rules import GrammarError
from jax_engine.text.grammar.schema import Document
from jax_engine.text.grammar.shapes import Scalar, Schema, Shape
from jax_engine.text.grammar.strings import admits_text, may_have_text, patterns_matching

_Rivals = dict[str | None, dict[Scalar | None, list[tuple[int, Shape]]]]  # each branch, by a key and its constant


def admits(shape: Shape, scalar: Scalar, wide: bool = False) -> bool:
    """`wide` asks whether any reader of regexes would accept it, and not whether all would."""
    kind, value = scalar
    if kind not in shape.types or (shape.scalars is not None and scalar not in shape.scalars):
        return False
    if kind == "string":
        return admits_text(shape, value, wide)
    return kind != "number" or shape.numbers.admits(value)


def written_member(shape: Shape, name: str) -> list[Schema]:
    """The schemas that we hold the value of a key to."""
    surely = patterns_matching(shape, name, wide=False)
    if shape.is_closed and name not in shape.names and not surely:
        return [False]
    return shape.member(name, surely, patterns_matching(shape, name, wide=True))


def _no_size_fits(shape: Shape, noun: str) -> bool:
    least, most = shape.sizes(noun)
    return most is not None and least > most


class Exclusion:
    """`ours` is a shape as we write it, and `rival` one as a validator reads it. False means only "not proven"."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._proven: dict[tuple[tuple[int, ...], tuple[int, ...]], bool] = {}
        self._rivals: dict[int, _Rivals] = {}

    def check(self, ours: Shape) -> None:
        for branches, taken in ours.choices:
            for index, rival in self._near_rivals(ours, branches):
                if index != taken and not self._shapes_differ(ours, rival):
                    raise GrammarError(
                        f"oneOf cannot be enforced, since one value might match its branches {taken} and {index}. "
                        "Use anyOf, or give each branch a required constant"
                    )

    def _near_rivals(self, ours: Shape, branches: list[Schema]) -> Iterator[tuple[int, Shape]]:
        """Leaves out those whose constant differs from ours, so that a long union is not compared pair by pair."""
        if id(branches) not in self._rivals:
            self._rivals[id(branches)] = self._by_tag(branches)
        for name, by_scalar in self._rivals[id(branches)].items():
            scalars = self._tag(ours, name) if name is None or ours.types == ("object",) else None
            for scalar in by_scalar if scalars is None else [None, *scalars]:
                yield from by_scalar.get(scalar, [])

    def _by_tag(self, branches: list[Schema]) -> _Rivals:
        rivals: _Rivals = defaultdict(lambda: defaultdict(list))
        for index, branch in enumerate(branches):
            for shape in self._document.shapes([branch]):
                name = next((name for name in shape.required if self._tag(shape, name)), None)
                scalars: Sequence[Scalar | None] | None = self._tag(shape, name)
                for scalar in scalars or [None]:
                    rivals[name][scalar].append((index, shape))
        return rivals

    def _tag(self, shape: Shape, name: str | None) -> list[Scalar] | None:
        """The constants that a key's value is one of, if there are such. With no name, those of the value itself."""
        listed = [each[name] for each in shape.values("properties", dict, "an object") if name in each]
        options = [shape] if name is None else self._document.shapes(listed)
        if any(option.scalars is None for option in options):
            return None
        return [scalar for option in options for scalar in option.scalars or ()]

    def _schemas_differ(self, ours: Sequence[Schema], rivals: Sequence[Schema]) -> bool:
        key = (tuple(map(id, ours)), tuple(map(id, rivals)))
        if key not in self._proven:
            self._proven[key] = False  # A proof may not rest on itself.
            shapes = self._document.shapes
            self._proven[key] = all(self._shapes_differ(one, other) for one in shapes(ours) for other in shapes(rivals))
        return self._proven[key]

    def _shapes_differ(self, ours: Shape, rival: Shape) -> bool:
        scalars = rival.scalars if ours.scalars is None else ours.scalars
        if scalars is not None:
            return not any(admits(rival, scalar, wide=True) and admits(ours, scalar) for scalar in scalars)
        return all(self._differ_as(kind, ours, rival) for kind in ours.types if kind in rival.types)

    def _differ_as(self, kind: str, ours: Shape, rival: Shape) -> bool:
        if kind == "object":
            return any(self._members_differ(ours, rival, name) for name in ours.required | rival.required)
        both = ours.both(rival)
        if kind == "number":
            return both.numbers.is_empty()
        if kind == "string":
            return not may_have_text(both)
        if kind == "array":
            present = range(min(both.sizes("Items")[0], both.prefix_length + 1))
            return _no_size_fits(both, "Items") or any(
                self._schemas_differ(ours.item(index), rival.item(index)) for index in present
            )
        return False

    def _members_differ(self, ours: Shape, rival: Shape, name: str) -> bool:
        # The readings change places, since a rival is held only to the schemas that every validator would apply.
        demanded = rival.member(name, patterns_matching(rival, name, wide=True), patterns_matching(rival, name, False))
        return self._schemas_differ(written_member(ours, name), demanded)
