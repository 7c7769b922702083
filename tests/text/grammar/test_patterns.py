"""Regexes, patterns and choices, in both directions, judged by Python's re."""

import json
import random
import re
from itertools import product

import pytest

from jax_engine.core.checks import InvalidRequestError
from tests.text.grammar.languages import Language
from tests.text.grammar.schemas import NULL, text

PLAIN = 'ab1_ \n"\\/-&['
DISPUTED = "é٣²\u0301\r\x1c\x85\ufeff\u2028🐘"  # Dialects differ on the classes that these are in.
ATOMS = [
    *("a", "b", "é", '"', "/", r"\/", r"\\", r"\n", r"\x41", r"\u00e9", " ", "."),
    *(r"\d", r"\D", r"\w", r"\W", r"\s", r"\S", "[ab]", '[^a"]', r"[\w-]", r"[^\d\s]", r"[^\W_]", r"[\s\S]", "[]a]"),
]


def random_regex(rng, depth=3):
    kind = rng.randrange(5) if depth else 0
    if kind == 0:
        return rng.choice(ATOMS)
    if kind == 1:
        return f"(?:{random_regex(rng, depth - 1)}){rng.choice(['*', '+', '?', '{2}', '{1,3}', '+?'])}"
    if kind == 2:
        return f"({random_regex(rng, depth - 1)}|{random_regex(rng, depth - 1)})"
    return random_regex(rng, depth - 1) + random_regex(rng, depth - 1)


def anchored(rng):
    return "|".join(rng.choice(["", "^"]) + random_regex(rng) + rng.choice(["", "$"]) for _ in range(rng.randint(1, 2)))


def words(rng):
    return ["".join(rng.choices(rng.choice([PLAIN, PLAIN + DISPUTED]), k=rng.randrange(4))) for _ in range(60)]


def check_a_regex(rng):
    regex = anchored(rng)
    language = Language(regex=regex)
    for word in language.samples(rng, 4, PLAIN.encode(), longest=40) + words(rng):
        verdicts = [bool(re.fullmatch(regex, word, flags)) for flags in (re.ASCII, re.UNICODE)]
        if word in language:
            assert verdicts[1] and (verdicts[0] or r"\s" in regex), (regex, word)
        elif set(word) <= set(PLAIN):
            assert not any(verdicts) or word.endswith("\n"), (regex, word)


def check_a_pattern(rng):
    pattern = anchored(rng)
    values = Language(json=text(pattern=pattern))
    keys = Language(json={"type": "object", "patternProperties": {pattern: NULL}, "additionalProperties": {"const": 1}})
    for word in [json.loads(sample) for sample in values.samples(rng, 4, PLAIN.encode(), longest=40)] + words(rng):
        written = json.dumps(word, ensure_ascii=False)
        matches = bool(re.search(pattern, word))
        is_plain = set(word) <= set(PLAIN) and not word.endswith("\n")  # Only Python's `$` matches before that.
        assert (written in values) in ([matches] if is_plain else [matches, False]), (pattern, word)
        allowed = [value for value in ("null", "1") if f"{{{written}: {value}}}" in keys]
        expected = ["null" if matches else "1"]
        assert allowed == expected or (not allowed and (not is_plain or "\\" in written)), (pattern, word)


@pytest.mark.parametrize("check", [check_a_regex, check_a_pattern])
def test_random_regexes_accept_exactly_their_matches(check):
    for seed in range(40):
        check(random.Random(seed))


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("^.$", "aé🐘", "\n\r\u2028"),
        ("^(?s:.)$", "a\n\r", ""),
        (r'^[^"\\]$', "a\n\x00", '"\\'),
        (r"^\p{Cc}$", "\n\x00", '"\\a'),
        (r"^\s$", " \n\xa0", "\x85\x1c\ufeff"),
        (r"^\S$", "aé", " \x85\x1c\ufeff"),
        (r"^\D$", "aé", "1٣"),
        (r"^\W$", "-€", "aé"),
        (r"^[\w\W]$", "aé\u0301\n", ""),
        ("^[a&&b[~~]$", "a&b[~", "c"),
        (r"^[+--\w-.]$", "+,-a.", "/"),
    ],
)
def test_a_class_holds_what_javascript_python_and_rust_agree_on(pattern, good, bad):
    language = Language(json=text(pattern=pattern))
    assert "".join(letter for letter in good + bad if json.dumps(letter, ensure_ascii=False) in language) == good


@pytest.mark.parametrize("regex", [r"a\bb", "a(?=b)$", r"(a)\1", "a$b", "a^b"])
def test_an_assertion_that_cannot_be_enforced_or_met_is_refused(regex):
    for structure in {"regex": regex}, {"json": text(pattern=regex)}:
        with pytest.raises(InvalidRequestError):
            Language(**structure)


def random_lookaround(rng, depth, loops):
    """Returns a pattern over a small alphabet. Without `loops`, no assertion is repeated."""
    kind = rng.randrange(7) if depth else rng.randrange(2)
    if kind < 2:
        return rng.choice(["a", "b", '"', ".", "[ab]", "a*", ".*", "b?", "[^a]+", "$", "^"][: 11 if kind else 9])
    inner = random_lookaround(rng, depth - 1, loops)
    if kind == 2:
        return f"(?{rng.choice('=!')}{inner})"
    if kind == 3:
        return f"(?:{inner}){rng.choice(['*', '+', '{2}'] if loops else ['?'])}"
    if kind == 4 and loops:
        return inner + rng.choice([r"\b", "(?<=a)", "(?<!a)", "(?<!ab)", "(?<=.b)"])
    other = random_lookaround(rng, depth - 1, loops)
    return f"(?:{inner}|{other})" if kind == 5 else inner + other


SHORT_WORDS = ["".join(letters) for length in range(5) for letters in product('ab"', repeat=length)]


def accepted_words(schema, words):
    try:
        language = Language(json=schema)
    except InvalidRequestError as error:
        assert "no text satisfies it" in str(error), schema
        return set()
    return {word for word in words if json.dumps(word, ensure_ascii=False) in language}


@pytest.mark.parametrize("loops", [False, True])
def test_lookaround_never_admits_a_mismatch_and_lookahead_outside_loops_is_exact(loops):
    for seed in range(60):
        rng = random.Random(seed)
        pattern = rng.choice(["", "^"]) + "".join(random_lookaround(rng, 3, loops) for _ in range(2))
        matches = {word for word in SHORT_WORDS if re.search(pattern, word)}
        found = accepted_words(text(pattern=pattern), SHORT_WORDS)
        others = accepted_words(text(**{"not": {"pattern": pattern}}), SHORT_WORDS)
        assert found <= matches and not others & matches, pattern
        if not loops and "^" not in pattern.replace("[^", "")[1:]:
            assert len(found) + len(others) == len(SHORT_WORDS), pattern


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"^(?=.*[a-z])(?=.*\d)(?!.*\s).{4,8}$", ["ab12", "abcd", "1234", "a 12", "a1", "a1234567b"]),
        (r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$", ["a.b@c", ".a@c", "a..b@c"]),
        (r"^(?!^[-.]*$)-?\d*\.?\d*$", ["1.5", "-.5", "-", ".", ""]),
        (r"^(?=.{1,7}$)((?!-)[a-z-]+(?<!-)\.)+[a-z]+$", ["a-b.c.d", "-a.b.c", "a-.b.c", "a.b-.c", "abc.defg"]),
        (r"^((?!\.\.).)*$", ["a.b/c.d", "a/../b", ""]),
        (r"\b(cat|dog)\b", ["a cat.", "dog", "cats", "bobcat"]),
        (r"^(\d+(,|$))+$", ["1,2,3", "1,", "1,,2"]),
        (r"(?i)^ab(?-i:c)$", ["ABc", "abC"]),
        ("(?x) ^ a + # letters\n [ ] b $", ["aa b", "aab"]),
        (r"^{[^\0]}\ \<\Z", ["{a} <", "{\0} <"]),
    ],
)
def test_the_usual_idioms_of_patterns_are_exact(pattern, words):
    assert accepted_words(text(pattern=pattern), words) == {word for word in words if re.search(pattern, word)}


def test_a_choice_is_one_of_its_strings_exactly():
    rng = random.Random(0)
    for _ in range(20):
        candidates = words(rng)
        language = Language(choice=candidates[:20])
        assert {word for word in candidates if word in language} == set(candidates[:20])
        assert set(language.samples(rng, 5)) <= set(candidates[:20])
