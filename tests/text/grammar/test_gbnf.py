"""A GBNF grammar lets through exactly its language, which is judged by enumerating it."""

import json
import random
import re
import subprocess
import sys
from itertools import product

import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from jax_engine.core.checks import InvalidRequestError
from tests.text.grammar.languages import Language

ALPHABET = "abéè"  # The last two begin with the same byte, and the lexer reads bytes.
LONGEST = 5
TEXTS = ["".join(letters) for length in range(LONGEST + 1) for letters in product(ALPHABET, repeat=length)]

JSON = r"""
root ::= gap value
value ::= (members | elements | quoted | numeral | "true" | "false" | "null") gap
members ::= "{" gap (pair ("," gap pair)*)? "}"
pair ::= quoted gap ":" gap value
elements ::= "[" gap (value ("," gap value)*)? "]"
quoted ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
numeral ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
gap ::= ([ \t\n] gap)?
"""
PROGRAM = r"""
root ::= function*
function ::= type name "(" (type name)? ")" block
block ::= "{" statement* "}"
type ::= ("int" | "char") gap
statement ::= type? name gap "=" gap sum ";" | "return" gap sum ";" | "while" "(" sum ")" block
  | "//" [^\n]* "\n" | "/*" ([^*] | "*"+ [^*/])* "*"+ "/"
sum ::= factor ([-+*/] factor)*
factor ::= name | [0-9]+ | "(" sum ")" | name "(" sum? ")"
name ::= [a-zA-Z_] [a-zA-Z_0-9]*
gap ::= [ \n]*
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= w "s"\nw ::= [a-z]+', ["cats", "ss", "sass"], ["s", "cat", "cats "]),
        ('root ::= [a-z]+ "s"', ["cats", "ss", "sass"], ["s", "cat"]),
        ('root ::= w "s" | "(" root ")" w\nw ::= [a-z]+', ["cats", "((cats)s)a"], ["(cat)s", "(cats)"]),
        ('root ::= "(" root ")" | n n\nn ::= [0-9]+', ["(12)", "123"], ["(1)"]),
        ('root ::= start\nstart ::= a-b a_b A\na-b ::= "1"\na_b ::= "2"\nA ::= "3"', ["123"], ["113"]),
        ('root ::= "èé" | "è" "é" | "abcd" | "ab" "cd" | ([aé] | [èa]) | [èé]', ["èé", "abcd", "a", "é"], ["ab", "éè"]),
        ("root ::= . .", ["\n🐘", "ab"], ["a"]),
        (r'root ::= [\u0030-\x32&&~~^-] "\U0001F418\t\\" [^\]a]', ["&🐘\t\\b", "-🐘\t\\\n"], ["3🐘\t\\b", "1🐘\t\\]"]),
        ('root ::= "a"{2} "b"{1,} "c"{0,1} "d"{0} # "e"\r\n', ["aab", "aabbc"], ["ab", "aabcc", "aabd"]),
        ('root ::= "%json" "<s>" | "a" endless\nendless ::= "(" endless ")"', ["%json<s>"], ["a"]),
        (JSON, ['{"a": [1, -2.5e3, "\\u00e9"] , "b": {}} ', "12"], ['{"a": 01}', "[1,]", '"\n"']),
        (PROGRAM, ["intmain(){returnx;return1=f(2);integer=1;while(a){/***/}}", ""], ["int f(){return;}"]),
    ],
)
def test_a_grammar_accepts_its_language_and_no_more(grammar, good, bad):
    language = Language(grammar=grammar)
    assert [text for text in good + bad if text in language] == good


def test_what_is_sampled_under_a_grammar_of_json_is_json():
    samples = Language(grammar=JSON).samples(random.Random(0), 60, b'{["1')
    assert {type(json.loads(text)) for text in samples} >= {dict, list, str, int}


def test_a_string_in_a_recursive_grammar_takes_the_parser_no_work():
    """The parser's steps are what make a mask slow, and a long token would need one for each character."""

    class Words:
        tokens = (
            [bytes([byte]) for byte in range(255)]
            + [bytes(letters) for letters in product(b"ens", repeat=7)]
            + [b"\xff"]
        )
        eos_token_id = len(tokens) - 1
        bos_token_id = None

        def __call__(self, text):
            return list(text)

    tokenizer = LLTokenizer(TokenizerWrapper(Words()))
    for grammar, prefix in (JSON, b'[{"a'), ('root ::= "(" root ")" | [a-z]+ "s"', b"(a"), (PROGRAM, b"int f(){//"):
        limits = LLParserLimits(step_max_items=500)
        matcher = LLMatcher(tokenizer, Language(grammar=grammar).source, log_level=0, limits=limits)
        assert matcher.consume_tokens(list(prefix))
        assert all(matcher.compute_logit_bias()[255:-1]), matcher.get_error()


@pytest.mark.parametrize(
    "rest",
    ['/a+/ "a"', 'A "a"\nA: "a"+', '%json {"type": "number", "minimum": 0.5, "maximum": 0.5} "0"'],
)
def test_a_lark_terminal_that_can_never_end_does_not_hang_the_mask(rest):
    """It runs in another process, since nothing could stop llguidance in this one."""
    code = """
import sys
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
class Bytes:
    tokens, eos_token_id, bos_token_id = [bytes([byte]) for byte in range(256)], 255, None
    __call__ = staticmethod(list)
matcher = LLMatcher(LLTokenizer(TokenizerWrapper(Bytes())), sys.argv[1])
for _ in range(10):
    assert matcher.consume_token(matcher.compute_logit_bias().index(200))
"""
    source = Language(grammar=f'start: ("x" | "y") {rest}').source
    assert subprocess.run([sys.executable, "-c", code, source], timeout=20, check=False).returncode == 0


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start ::= "a"', "'root' not found"),
        ('root ::= "a"\nb ::= ("b"', "unclosed parenthesis in line 2"),
        ('root ::= "a', "unexpected"),
        (r'root ::= "\q"', "bad escape"),
        ("root ::= [z-a]", "backwards range"),
        ('root ::= "a"{3,2}', "backwards repetition"),
        ('root ::= "a" root', "no text satisfies it"),
    ],
)
def test_a_faulty_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Language(grammar=grammar)


def joined(left, right):
    by_length = [[text for text in right if len(text) <= most] for most in range(LONGEST + 1)]
    return {one + other for one in left for other in by_length[LONGEST - len(one)]}


def repeated(texts, least, most):
    found = set()
    power = {""}
    for count in range(most + 1):
        found |= power if count >= least else set()
        power = joined(power, texts)
    return found


def random_expression(rng, names, depth):
    """Returns a random expression's GBNF, and a function from each rule's short texts to the expression's."""
    kind = rng.randrange(3, 8) if depth and rng.random() < 0.8 else rng.randrange(3)
    if kind == 0:
        word = "".join(rng.choices(ALPHABET, k=rng.choice([0, 1, 1, 2, 2, 3])))
        return f'"{word}"', lambda _: {word}
    if kind == 1:
        letters = rng.sample(ALPHABET, rng.randint(1, 2))
        return f"[{''.join(letters)}]", lambda _: set(letters)
    if kind == 2:
        name = rng.choice(names)
        return name, lambda rules: rules[name]
    left, left_texts = random_expression(rng, names, depth - 1)
    if kind == 3:
        counts = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2)}
        operator = rng.choice(list(counts))
        return f"({left}){operator}", lambda rules: repeated(left_texts(rules), *counts[operator])
    right, right_texts = random_expression(rng, names, depth - 1)
    if kind <= 5:
        return f"({left} | {right})", lambda rules: left_texts(rules) | right_texts(rules)
    return f"{left} {right}", lambda rules: joined(left_texts(rules), right_texts(rules))


def in_lark(gbnf):
    """Rewrites GBNF in Lark with one character in each terminal, so that greedy terminals change nothing."""
    lark = re.sub(r'"(\w*)"', lambda word: "(" + (" ".join(f'"{letter}"' for letter in word[1]) or '""') + ")", gbnf)
    return re.sub(r"\[\w+]", r"/\g<0>/", lark).replace(" ::=", ":") + "\nstart: root"


def check_a_grammar(rng, notation=str):
    names = ["root", "one", "two"]
    rules = {name: random_expression(rng, names[rng.randrange(2) :], 3) for name in names}
    grammar = "\n".join(f"{name} ::= {source}" for name, (source, _) in rules.items())
    texts = {name: set() for name in names}
    before = None
    while texts != before:
        before = texts
        texts = {name: texts_of(before) for name, (_, texts_of) in rules.items()}
    if not texts["root"]:
        return 0
    language = Language(grammar=notation(grammar))
    good = sorted(texts["root"])
    for text in rng.sample(good, min(len(good), 60)) + rng.sample(TEXTS[:85], 40) + rng.sample(TEXTS, 20):
        assert (text in language) == (text in texts["root"]), (grammar, text)
    for text in language.samples(rng, 5, longest=12) if notation is str else []:  # Lark may lead into an endless rule.
        assert len(text) > LONGEST or text in texts["root"], (grammar, text)
    return 1


@pytest.mark.parametrize(("notation", "count"), [(str, 200), (in_lark, 40)], ids=["gbnf", "lark"])
def test_random_grammars_accept_exactly_their_languages(notation, count):
    assert sum(check_a_grammar(random.Random(seed), notation) for seed in range(count)) > count / 2
