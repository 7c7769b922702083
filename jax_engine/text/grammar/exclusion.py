"""Enforces a schema's oneOf.

oneOf demands that a value match exactly one branch, but a grammar can only say "any of these". The two agree if no
value that we write for one branch also satisfies another branch, its rival. This module tries to prove that, from
types, constants, bounds, patterns and required keys. Where it cannot, it narrows the branch: by requiring a tag that
has a default, or else by adding the rival's negation.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax_engine.text.grammar.schema import SchemaDocument, product
from jax_engine.text.grammar.shapes import Scalar, Schema, Shape
from jax_engine.text.grammar.strings import admits_text, may_have_text, patterns_matching

# A oneOf's (branch index, shape) pairs, by the name of a required key that must hold a constant, and then by that
# constant. The name None stands for the value itself, and the constant None for any value.
_RivalsByTag = dict[str | None, dict[Scalar | None, list[tuple[int, Shape]]]]


def admits(shape: Shape, scalar: Scalar, wide: bool = False) -> bool:
    """Whether a constant satisfies a shape: in every regex dialect, or with `wide`, in at least one."""
    kind, value = scalar
    if kind not in shape.types or (shape.scalars is not None and scalar not in shape.scalars):
        return False
    if kind == "string":
        return admits_text(shape, value, wide)
    return kind != "number" or shape.numbers.admits(value)


def written_member_schemas(shape: Shape, name: str) -> list[Schema]:
    """Returns the schemas that our grammar enforces on the value of this key."""
    surely = patterns_matching(shape, name, wide=False)
    if shape.is_closed and name not in shape.unnegated.names and not surely:
        return [False]
    return shape.member(name, surely, patterns_matching(shape, name, wide=True))


def _no_size_fits(shape: Shape, noun: str) -> bool:
    least, most = shape.sizes(noun)
    return most is not None and least > most


class OneOfChecker:
    """Proves that shapes are disjoint. A result of False means only that no proof was found.

    `written` is a shape as our grammar writes it, and `rival` is a shape as any JSON Schema validator may read it.
    """

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._proven: dict[tuple[tuple[int, ...], tuple[int, ...]], bool] = {}
        self._rivals: dict[int, _RivalsByTag] = {}

    def exclusive(self, written: Shape) -> list[Shape]:
        """Returns shapes within this one that match no other branch of any oneOf on its path."""
        negations = []
        for schema, taken in written.one_of_branches:
            branches = schema["oneOf"]
            overlapping = set()
            for index, rival in self._possible_rivals(written, branches):
                if index == taken or index in overlapping or self._shapes_are_disjoint(written, rival):
                    continue
                if tagged := self._told_apart_by_tag(written, rival):
                    written = tagged
                else:
                    overlapping.add(index)
                    negations.append(self._document.negation(branches[index]))
        shapes = [written]
        for negation in negations:  # Most ways to fail a rival also fail this branch, and would multiply if kept.
            shapes = list(filter(self._may_be_written, product(shapes, self._document.shapes([negation]))))
        return shapes

    def _may_be_written(self, shape: Shape) -> bool:
        members = (self._document.shapes(written_member_schemas(shape, name)) for name in shape.required)
        return shape.types != ("object",) or all(members)

    def _told_apart_by_tag(self, written: Shape, rival: Shape) -> Shape | None:
        """Returns the shape with one more key required, if that key's constants rule the rival out."""
        for name in written.names:
            if name not in written.required and self._constants_of(written, name):
                tagged = written.narrowed(required=[name])
                if self._shapes_are_disjoint(tagged, rival):
                    return tagged
        return None

    def _possible_rivals(self, written: Shape, branches: list[Schema]) -> Iterator[tuple[int, Shape]]:
        """Skips the branches with a different constant, so that a long tagged union is not compared pair by pair."""
        if id(branches) not in self._rivals:
            self._rivals[id(branches)] = self._index_by_tag(branches)
        for name, by_scalar in self._rivals[id(branches)].items():
            scalars = self._constants_of(written, name) if name is None or written.types == ("object",) else None
            for scalar in by_scalar if scalars is None else [None, *scalars]:
                yield from by_scalar.get(scalar, [])

    def _index_by_tag(self, branches: list[Schema]) -> _RivalsByTag:
        rivals: _RivalsByTag = defaultdict(lambda: defaultdict(list))
        for index, branch in enumerate(branches):
            for shape in self._document.shapes([branch], wide=True):
                name = next((name for name in shape.required if self._constants_of(shape, name)), None)
                scalars: Sequence[Scalar | None] | None = self._constants_of(shape, name)
                for scalar in scalars or [None]:
                    rivals[name][scalar].append((index, shape))
        return rivals

    def _constants_of(self, shape: Shape, name: str | None) -> list[Scalar] | None:
        """Returns the constants that this key may hold, or None if it may hold other values too.

        If `name` is None, it answers for the value itself.
        """
        listed = [
            properties[name] for properties in shape.values("properties", dict, "an object") if name in properties
        ]
        options = [shape] if name is None else self._document.shapes(listed, wide=True)
        if any(option.scalars is None for option in options):
            return None
        return [scalar for option in options for scalar in option.scalars or ()]

    def _schemas_are_disjoint(self, written: Sequence[Schema], rivals: Sequence[Schema]) -> bool:
        key = (tuple(map(id, written)), tuple(map(id, rivals)))
        if key not in self._proven:
            self._proven[key] = False  # In a recursive schema, a proof may not depend on itself.
            shapes = self._document.shapes
            pairs = ((one, other) for one in shapes(written) for other in shapes(rivals, wide=True))
            self._proven[key] = all(self._shapes_are_disjoint(one, other) for one, other in pairs)
        return self._proven[key]

    def _shapes_are_disjoint(self, written: Shape, rival: Shape) -> bool:
        scalars = rival.scalars if written.scalars is None else written.scalars
        if scalars is not None:
            return not any(admits(rival, scalar, wide=True) and admits(written, scalar) for scalar in scalars)
        return all(self._are_disjoint_as(kind, written, rival) for kind in written.types if kind in rival.types)

    def _are_disjoint_as(self, kind: str, written: Shape, rival: Shape) -> bool:
        if kind == "object":
            return any(self._members_are_disjoint(written, rival, name) for name in written.required | rival.required)
        common = written.intersection(rival)
        if kind == "number":
            return common.numbers.is_empty()
        if kind == "string":
            return not may_have_text(common)
        if kind == "array":
            present = range(min(common.sizes("Items")[0], common.prefix_length + 1))
            return _no_size_fits(common, "Items") or any(
                self._schemas_are_disjoint(written.item(index), rival.item(index)) for index in present
            )
        return False

    def _members_are_disjoint(self, written: Shape, rival: Shape, name: str) -> bool:
        # A rival is held only to the schemas that every validator would apply, so the two readings change places.
        wide_matches = patterns_matching(rival, name, wide=True)
        narrow_matches = patterns_matching(rival, name, wide=False)
        demanded = rival.member(name, surely=wide_matches, maybe=narrow_matches)
        return self._schemas_are_disjoint(written_member_schemas(written, name), demanded)
