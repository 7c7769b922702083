"""Writes the terminals for the JSON numbers in a range, for minimum, maximum and multipleOf.

A range is split by sign and by the number of digits. Each part becomes a small automaton that reads one digit at a
time, and tracks which bounds still apply and the remainder so far. Every number that it accepts is in the range both
when it is read exactly and when it is rounded to a double, since JSON parsers do either.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import groupby
from typing import NamedTuple

from jax_engine.text.grammar.rules import NEVER, Rules

Number = int | Decimal  # as the schema wrote it

_EXACT_INTEGERS = 2**53  # A double holds every integer up to this.
_LARGEST = Fraction(10**308)  # A double overflows a little above this.
_SMALLEST = Fraction("5e-324")
_SIGNIFICANT_DIGITS = 40  # A bound with more digits is rounded into the range.
_EXACT_DIGITS = 15  # A double holds every decimal that has this many significant digits.
# Exponents are allowed only in a range that is wholly above this, or wholly below its inverse. In a range such as 0 to
# 1 they are a trap: "8" would be legal as the start of "8e-1", and a model that has written it adds digits for ever
# rather than the exponent.
_EXPONENT_THRESHOLD = Fraction(10**15)
_MAX_REMAINDERS = 50  # The automaton for multipleOf has a state for each remainder at each digit.
_ANY_FLOAT = (
    r"/-?((0|[1-9][0-9]{0,307})(\.[0-9]+)?"
    r"|(0|[1-9][0-9]{0,99})(\.[0-9]+)?[eE](-[0-9]{1,3}|\+?[01]?[0-9]{1,2})"
    r"|[0-9](\.[0-9]+)?[eE]\+?(2[0-9]{2}|30[0-7]))/"
)


class Bound(NamedTuple):
    """A lower bound. An upper bound is stored as a lower bound on the negated number."""

    value: Number
    exclusive: bool

    def admits(self, number: Number) -> bool:
        readings = [(number, self.value), (_double(number), _double(self.value))]
        return all(read > bound if self.exclusive else read >= bound for read, bound in readings)

    def least(self, integer: bool) -> Fraction:
        """Returns the least number that passes, whether a reader rounds it, the bound, both or neither to a double."""
        exact = Fraction(self.value)
        double = _double(self.value)
        if self.exclusive:
            double = math.nextafter(double, math.inf)
        elif abs(exact) <= _EXACT_INTEGERS or (integer and isinstance(self.value, int)):
            return exact
        elif double < exact and isinstance(self.value, int):
            double = math.nextafter(double, math.inf)
        if math.isinf(double):
            return 2 * _LARGEST if double > 0 else -_LARGEST
        least = max(exact, Fraction(repr(double)))
        return max(least, Fraction(double)) if abs(double) > _EXACT_INTEGERS else least


def negated(number: Number) -> Number:
    """Negates exactly. The minus operator would round a Decimal to the context's precision."""
    return -number if isinstance(number, int) else number.copy_negate()


def _double(number: Number) -> float:
    return float(Decimal(number))


@dataclass(frozen=True)
class Range:
    """Everything that a shape demands of a number. `steps` holds the values of multipleOf."""

    lower: tuple[Bound, ...]
    upper: tuple[Bound, ...]
    steps: tuple[Number, ...]
    integer: bool

    def admits(self, number: Number) -> bool:
        return (
            all(bound.admits(number) for bound in self.lower)
            and all(bound.admits(negated(number)) for bound in self.upper)
            and (self.step is None or Fraction(number) % self.step == 0)
        )

    def is_empty(self) -> bool:
        """Whether its bounds alone leave no number."""
        return any(
            Fraction(low.value) + Fraction(high.value) > 0
            or (low.value == negated(high.value) and (low.exclusive or high.exclusive))
            for low in self.lower
            for high in self.upper
        )

    @property
    def step(self) -> Fraction | None:
        """The least common multiple of the steps, which include 1 for an integer. It is None if there are none."""
        steps = [Fraction(step) for step in self.steps]
        if self.integer:
            steps.append(Fraction(1))
        if not steps:
            return None
        return Fraction(math.lcm(*(step.numerator for step in steps)), math.gcd(*(step.denominator for step in steps)))

    def ends(self) -> tuple[Fraction, Fraction]:
        """Returns the least and the greatest number that may be written. Neither would overflow a double."""
        low = max([-_LARGEST, *(bound.least(self.integer) for bound in self.lower)])
        high = -max([-_LARGEST, *(bound.least(self.integer) for bound in self.upper)])
        return low, high


def spellings(number: Number, integer: bool) -> list[str]:
    """Returns the ways to write a constant. It is spelt as `json.dumps` would, unless that changes its value."""
    if isinstance(number, int):
        return [str(number)]
    double = float(number)
    spelt = repr(double) if Decimal(repr(double)) == number else str(number)
    if number != int(number) or number != double:
        return [spelt]
    return [str(int(number))] if integer else [spelt, str(int(number))]


def _exponent(number: Fraction) -> int:
    """Returns the power of ten of a positive number's first digit."""
    guess = len(str(number.numerator)) - len(str(number.denominator))
    return guess - (number < Fraction(10) ** guess)


def _decimal_places(number: Fraction) -> int:
    """Returns how many digits the number has after the point."""
    places = 0
    while 10**places % number.denominator:
        places += 1
    return places


def _by_sign(low: Fraction, high: Fraction) -> Iterator[tuple[str, Fraction, Fraction]]:
    """Splits a range into (sign, least magnitude, greatest magnitude). Only a range with negative numbers has -0."""
    if high >= 0:
        yield "", max(low, Fraction(0)), high
    if low < 0:
        yield '"-" ', max(-high, Fraction(0)), -low


def _by_exponent(low: Fraction, high: Fraction) -> Iterator[tuple[int, int, Fraction, Fraction]]:
    """Splits a positive range into (first exponent, last exponent, least mantissa, greatest mantissa).

    A greatest mantissa of 10 means that there is no upper limit.
    """
    first = _exponent(low)
    last = _exponent(high)
    bottom = low / Fraction(10) ** first
    top = high / Fraction(10) ** last
    if first == last:
        yield first, last, bottom, top
        return
    yield first, first, bottom, Fraction(10)
    if first + 1 < last:
        yield first + 1, last - 1, Fraction(1), Fraction(10)
    yield last, last, Fraction(1), top


class _Digits(NamedTuple):
    """A state of the automaton: what the rest of a number may be.

    Its next `size` digits, read as one integer, lie from `low` to `high`. A `high` of 10**size means that any digits
    may follow those. Digits that are left out count as zeros.
    """

    size: int
    low: int
    high: int
    whole: int  # the digits still to come before the point, or -1 if the point has been written
    fraction: bool  # whether a point may be written
    step: int = 0  # if not 0, that integer plus `carried` is a multiple of this, and only zeros follow it
    carried: int = 0  # the remainder of the digits so far

    def after(self, digit: int) -> "_Digits | None":
        """Returns the state after one more digit, or None if no number in the range continues so."""
        unit = 10 ** (self.size - 1)
        low = max(self.low - digit * unit, 0)
        high = min(self.high - digit * unit, unit)
        carried = (self.carried + digit * unit) % self.step if self.step else 0
        least = low + (-(low + carried) % self.step if self.step else 0)
        if least > min(high, unit - 1):
            return None
        return _Digits(self.size - 1, low, high, max(self.whole - 1, -1), self.fraction, self.step, carried)


def _mantissas(bottom: Fraction, top: Fraction, whole: int, fraction: bool) -> _Digits:
    count = min(max(_decimal_places(bottom), _decimal_places(top)) + 1, _SIGNIFICANT_DIGITS)
    scale = 10 ** (count - 1)
    return _Digits(count, math.ceil(bottom * scale), math.floor(top * scale), whole, fraction)


class NumberWriter:
    """Adds the terminals for ranges to a grammar. Ranges share the states that they have in common."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.symbol = cache(self._write_range)
        self._digits = cache(self._write_digits)
        self._naturals = cache(self._write_naturals)

    def _write_range(self, numbers: Range) -> str:
        low, high = numbers.ends()
        step = numbers.step
        if low > high:
            return NEVER
        if step is None and not (numbers.lower or numbers.upper):
            return self._rules.terminal(_ANY_FLOAT)
        if step is None:
            return self._any(
                sign + option for sign, least, most in _by_sign(low, high) for option in self._floats(least, most)
            )
        if numbers.integer and not numbers.steps:
            return self._any(
                sign + self._naturals(max(math.ceil(least), 1 if sign else 0), math.floor(most))
                for sign, least, most in _by_sign(low, high)
            )
        return self._multiples(low, high, step, numbers.integer)

    def _multiples(self, low: Fraction, high: Fraction, step: Fraction, integer: bool) -> str:
        """Writes the multiples of `step` in a range.

        A step with too many remainders for our automaton is left to llguidance's own compiler of schemas, which has an
        operator for multiples that Lark cannot reach. It gets bounds that are multiples themselves, and short enough
        for it to read exactly.
        """
        places = _decimal_places(step)
        is_costly = int(str(step.numerator).rstrip("0")) > _MAX_REMAINDERS
        largest = Fraction(10**_EXACT_DIGITS - 1, 10**places if is_costly else 1)
        low = math.ceil(max(low, -largest) / step) * step
        high = math.floor(min(high, largest) / step) * step
        if low > high:
            return NEVER
        if not is_costly or high - low <= _MAX_REMAINDERS * step:
            return self._any(
                sign + option
                for sign, least, most in _by_sign(low, high)
                for option in self._by_length(least, most, step, not integer)
            )
        ends = {"minimum": float(low), "maximum": float(high), "multipleOf": float(step)}
        symbol = self._rules.embedded({"type": "number" if places else "integer", **ends})
        if integer or places:
            return symbol
        return self._rules.rule([symbol], [symbol, self._rules.terminal(r"/\.0+/")])

    def _any(self, options: Iterable[str]) -> str:
        kept = [option for option in options if NEVER not in option]
        return self._rules.terminal(" | ".join(kept)) if kept else NEVER

    def _floats(self, low: Fraction, high: Fraction) -> Iterator[str]:
        if low == 0:
            yield r"/0(\.0+)?/"
        if max(low, _SMALLEST) > high:
            return
        for first, last, bottom, top in _by_exponent(max(low, _SMALLEST), high):
            if high < 1 / _EXPONENT_THRESHOLD or low > _EXPONENT_THRESHOLD:
                up = r"/[eE]\+?0?/ " + self._naturals(max(first, 0), last)
                down = "/[eE]-0?/ " + self._naturals(max(-last, 1), -first)
                yield f"{self._digits(_mantissas(bottom, top, 1, True))} {self._any([up, down])}"
            if first < 0:
                zeros = rf"/0\.0{{{max(-last - 1, 0)},{-first - 1}}}/"
                yield f"{zeros} {self._digits(_mantissas(bottom, top, -1, True))}"
            if first == last >= 0:
                yield self._digits(_mantissas(bottom, top, first + 1, True))
            elif last >= 0:
                yield rf"/[1-9][0-9]{{{max(first, 0)},{last}}}(\.[0-9]+)?/"

    def _write_naturals(self, low: int, high: int) -> str:
        if low > high:
            return NEVER
        options = ['"0"'] if low == 0 else []
        for first, last, bottom, top in _by_exponent(Fraction(max(low, 1)), Fraction(high)) if high else ():
            if first < last:
                options.append(f"/[1-9][0-9]{{{first},{last}}}/")
            else:
                options.append(self._digits(_mantissas(bottom, top, first + 1, False)))
        return self._any(options)

    def _by_length(self, low: Fraction, high: Fraction, step: Fraction, fraction: bool) -> Iterator[str]:
        places = _decimal_places(step)
        scale = 10**places
        for whole in range(1, _EXACT_DIGITS + 1):
            least = max(int(low * scale), 10 ** (whole - 1) * scale if whole > 1 else 0)
            most = min(int(high * scale), 10**whole * scale)
            if least <= most:
                yield self._digits(_Digits(whole + places, least, most, whole, fraction, int(step * scale)))

    def _write_digits(self, rest: _Digits) -> str:
        """Writes one terminal for each state of the automaton. A single regex could not share states between paths."""
        if rest.size == 0 or (rest.low == 0 and not rest.step and rest.high in (0, 10**rest.size)):
            digit = "[0-9]" if rest.high and not rest.step else "0"
            if rest.whole < 0:
                return f"/{digit}*/"
            return f"/{digit}{{{rest.whole}}}" + (rf"(\.{digit}+)?/" if rest.fraction else "/")
        point = '"." ' if rest.whole == 0 else ""
        options = []
        for after, run in groupby(range(10), rest.after):
            digits = list(run)
            if after is not None:
                options.append(f"{point}/[{digits[0]}-{digits[-1]}]/ {self._digits(after)}")
        if rest.whole <= 0 and rest.low == rest.carried == 0:
            options.append('""')
        return self._any(options)
