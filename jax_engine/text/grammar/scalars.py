"""Lists and spells the values of a shape that has only a few, such as an enum."""

import json
import math

from jax_engine.text.grammar.exclusion import admits
from jax_engine.text.grammar.numbers import spellings
from jax_engine.text.grammar.rules import MAX_DISTINCT, literal
from jax_engine.text.grammar.shapes import Scalar, Shape


def constant_texts(scalar: Scalar, is_integer: bool) -> list[str]:
    """Returns the Lark for each way to write a constant."""
    kind, value = scalar
    texts = spellings(value, is_integer) if kind == "number" else [json.dumps(value, ensure_ascii=False)]
    return [literal(text) for text in texts]


def few_values(shape: Shape) -> list[Scalar] | None:
    """Returns all the values of a shape, or None if they are not scalars or may be too many to list."""
    if shape.scalars is not None:
        return [scalar for scalar in shape.scalars if admits(shape, scalar)]
    values: list[Scalar] = []
    for kind in shape.types:
        if kind in ("null", "boolean"):
            values += [(kind, None)] if kind == "null" else [(kind, True), (kind, False)]
            continue
        if kind != "number" or not shape.numbers.integer:
            return None
        low, high = shape.numbers.ends()
        step = int(shape.numbers.step or 1)
        if high - low > MAX_DISTINCT * step:
            return None
        values += [(kind, number) for number in range(math.ceil(low / step) * step, math.floor(high) + 1, step)]
    return values
