"""Grammars and bad words on the host alone: their masks, their limits and what requests share."""

import calendar
import gc
import json
import random
import re
import tracemalloc
import weakref
from array import array
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from tokenizers import normalizers

from jax_engine import SamplingParams
from jax_engine import StructuredOutputsParams as Structured
from jax_engine.core.limits import Limits
from jax_engine.core.plan import pack_bits
from jax_engine.core.request.validator import RequestValidator
from jax_engine.text import constraints
from jax_engine.text.detokenizer import StreamDetokenizer
from jax_engine.text.grammar import lexers, matching, trial
from tests.text.families import byte_level, sentencepiece
from tests.text.grammar.schemas import INTEGER, SCHEMAS, record, ref

VOCAB = 288  # Both families have fewer tokens. llguidance's masks are then a word longer than ours.
PROMPT = [97, 98]


class Rig:
    """A validator for a small tokenizer, which turns options into constraints with no model."""

    def __init__(self, family, folder, scope="key"):
        self.family = family
        self.tokenizer = family.load(folder)
        self.bos = len(family.pieces) - 2
        self.eos = len(family.pieces) - 1
        limits = Limits(VOCAB, pack_bits(range(len(family.pieces)), VOCAB), 4096, 1, 1, 0, 16, 256)
        eos = frozenset([self.bos, self.eos])
        self.validator = RequestValidator(
            limits, eos, scope, None, constraints.TextCompiler(self.tokenizer, limits, eos)
        )

    def request(self, params=None, options=(), **structure):
        params = params or SamplingParams(structured_outputs=Structured(**structure))
        return self.validator.request(PROMPT, params, spare_seed=0, **dict(options))

    def constraint(self, params=None, **structure):
        return self.request(params, **structure).constraints[0]()

    def walk(self, constraint, seed=0, longest=300):
        """Returns a random answer that the constraint allows."""
        rng = random.Random(seed)
        answer = []
        while len(answer) < longest and (token := rng.choice(allowed(constraint, answer))) < self.bos:
            answer.append(token)
        return answer

    def accepts(self, text, **structure):
        """Whether the structure accepts this text, spelt in the first tokens that fit."""
        constraint = self.constraint(**structure)
        answer = []
        left = text.encode()
        while fitting := [id for id in allowed(constraint, answer) if left.startswith(self.family.pieces[id])]:
            answer.append(fitting[0])
            left = left.removeprefix(self.family.pieces[fitting[0]])
        return not left and self.eos in allowed(constraint, answer)


def allowed(constraint, answer, position=None):
    """Returns the ids that the constraint allows after this answer, or at `position` in it."""
    mask = constraint.allowed(
        array("i", PROMPT + answer), len(PROMPT) + (len(answer) if position is None else position)
    )
    assert mask.dtype == np.uint32 and mask.shape == (VOCAB // 32,)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


@pytest.fixture
def rig(tmp_path):
    return Rig(byte_level(), tmp_path)


@pytest.mark.parametrize("family", [byte_level, sentencepiece])
def test_the_text_that_the_caller_gets_is_the_text_that_the_grammar_judged(family, tmp_path):
    family = family()
    family.library.normalizer = normalizers.NFC()
    rig = Rig(family, tmp_path)
    assert rig.tokenizer.all_token_bytes(len(family.pieces)) == family.pieces
    for choice in ["ab ab", " ab", "  a", "e\u0301", "</s>", "<s> a", "a▁b", "€ €", '"\\/.*|\x7f\n🐘', "", "ab" * 200]:
        request = rig.request(choice=[choice])
        detokenizer = StreamDetokenizer(rig.tokenizer, (rig.bos,), request.sampling)
        answer = rig.walk(request.constraints[0](), longest=1000)
        assert "".join(detokenizer.push(token, True)[0] for token in answer) == choice


def test_a_mask_holds_just_the_tokens_that_keep_the_text_a_prefix(rig):
    constraint = rig.constraint(regex="[ab ]{2,5}")
    pieces = rig.family.pieces
    for answer in [], [97], [97, 32], [97, 32, 98, 98], [97, 32, 98, 98, 97]:
        expected = [id for id, piece in enumerate(pieces) if re.fullmatch(b"[ab ]{1,5}", bytes(answer) + piece)]
        assert allowed(constraint, answer) == expected + [rig.bos, rig.eos] * (len(answer) >= 2)


def test_stop_token_ids_end_a_complete_structure_too(rig):
    constraint = rig.constraint(SamplingParams(structured_outputs=Structured(regex="x"), stop_token_ids=[7, VOCAB - 1]))
    assert [allowed(constraint, answer) for answer in ([], [120], [120, 7])] == [[120], [7, rig.bos, rig.eos], []]


def test_lark_can_name_special_tokens_but_no_id_without_a_token(rig):
    assert allowed(rig.constraint(grammar="start: </s>"), []) == [rig.eos]
    assert allowed(rig.constraint(grammar=f"start: <[{rig.eos}-{VOCAB - 1}]> | <[5]>"), []) == [5, rig.eos]


@pytest.mark.parametrize("name", ["tree", "tool call", "unicode keys", "coordinates", "multiple"])
def test_drafts_leave_no_trace_in_any_order(rig, name):
    """The oracle is a new constraint, which is shown only the tokens before the position."""
    rng = random.Random(1)
    make = rig.request(json=SCHEMAS[name]).constraints[0]
    constraint = make()
    answer = rig.walk(make(), longest=90)
    other = rig.walk(make(), seed=1, longest=90)
    for known in range(len(answer)):
        forced = constraint.forced(array("i", PROMPT + answer[:known]))
        assert all(allowed(make(), answer[:known] + forced[:at]) == [forced[at]] for at in range(len(forced[:3])))
        drafts = rng.choice([answer, other])[known : known + 4]
        drafts.insert(rng.randrange(5), rng.choice([rig.eos, 0, 34, 48, VOCAB - 1]))
        tokens = answer[:known] + drafts
        for position in rng.sample([rng.randint(0, known), *range(known, len(tokens) + 1)], 3):
            assert allowed(constraint, tokens, position) == allowed(make(), tokens[:position])
        constraint.rewind(len(PROMPT) + known)


def test_each_token_costs_one_mask_however_long_the_answer(rig, monkeypatch):
    compute = matching.GrammarConstraint._compute
    counts = []
    monkeypatch.setattr(matching.GrammarConstraint, "_compute", lambda self, n: counts.append(n) or compute(self, n))
    constraint = rig.constraint(regex="[xy]*")
    for known in range(0, 400, 4):
        constraint.forced(array("i", PROMPT + [120] * known))
        for position in 2 * list(range(known, known + 4)):
            allowed(constraint, [120] * (known + 3), position)
        constraint.rewind(len(PROMPT) + known)
    assert counts == list(range(400)) and len(constraint._states) <= 4


@pytest.mark.parametrize("heavy", ["[01]((b{1000}){1000}){1000}", "[01]" + "b?c?" * 3000], ids=["forced", "free"])
def test_a_draft_that_is_too_much_work_fails_only_its_own_position(rig, heavy, monkeypatch):
    monkeypatch.setattr(lexers, "MAX_LEXER_STATES", 200)
    monkeypatch.setattr(lexers, "INITIAL_LEXER_STATES", 200)
    monkeypatch.setattr(lexers, "PRIVATE_MASK_FUEL", 5000)
    make = rig.request(regex=f"x[yz]+|-[pq]{heavy}").constraints[0]
    constraint = make()
    neighbour = make()
    assert allowed(neighbour, [120]) == [121, 122]
    for _ in range(2):
        with pytest.raises(ValueError, match=r"^structured_outputs is too complex: one mask takes its lexer"):
            allowed(constraint, list(b"-p0"))
        assert constraint.forced(array("i", PROMPT + list(b"-p0"))) == []
    constraint.rewind(len(PROMPT))
    for sequence in constraint, neighbour, make():
        assert allowed(sequence, [120, 121]) == [121, 122, rig.bos, rig.eos]


def test_requests_that_together_exhaust_a_lexer_all_get_their_masks(rig, monkeypatch):
    monkeypatch.setattr(lexers, "INITIAL_LEXER_STATES", 40)
    make = rig.request(regex="([xy]-)*x-([xy]-){12}").constraints[0]
    rng = random.Random(0)
    used = []
    answers = {make(): [] for _ in range(20)}
    for _ in range(30):
        for constraint, answer in answers.items():
            assert {120, 121} <= set(allowed(constraint, answer))
            answer.append(rng.choice(b"xy"))
            assert allowed(constraint, answer) == [45]
            answer.append(45)
            used.append(constraint._lexer)
    assert len(set(used)) > 2


def test_a_long_answer_goes_on_after_another_request_has_exhausted_its_lexer(rig):
    """Each 1 adds to every later state of the lexer, so replaying the answer takes more fuel than one mask has."""
    make = rig.request(regex="[01]*1[01]{3000}|-[pq]((b{1000}){1000}){1000}").constraints[0]
    constraint = make()
    answer = random.Random(0).choices(b"01", k=1500)
    assert allowed(constraint, answer[:-1]) == [48, 49]
    with pytest.raises(ValueError, match="too complex"):
        allowed(make(), list(b"-p"))
    assert allowed(constraint, answer) == [48, 49]


def test_slow_masks_fail_no_request_and_are_the_same_without_the_gil(rig, monkeypatch):
    make = rig.request(grammar="start: e\ne: /[0-9]/ | e e").constraints[0]
    clock = count(step=0.3)
    monkeypatch.setattr(matching.time, "thread_time", lambda: next(clock))
    assert allowed(make(), [48] * 40) == [*range(48, 58), rig.bos, rig.eos]


def test_a_parser_that_grows_without_end_fails_its_request(rig, monkeypatch):
    monkeypatch.setattr(matching, "MAX_PARSING_SECONDS", 0.01)
    constraint = rig.constraint(grammar="start: e\ne: /[0-9]/ | e e")
    with pytest.raises(ValueError, match="too much memory"):
        for length in range(2000):
            allowed(constraint, [48] * length)


def test_a_lexer_lives_only_while_a_sequence_runs_and_a_released_one_resumes(rig):
    make = rig.request(regex="(xy)*z").constraints[0]
    first = make()
    second = make()
    assert allowed(first, list(b"xyx")) == allowed(second, list(b"x")) == [121]
    lexer = weakref.ref(first._lexer)
    first.release()
    assert lexer() is second._lexer
    del second
    assert lexer() is None
    assert allowed(first, list(b"xyxy")) == [120, 122]


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({}, '{"a": [1, 2]}', ['{"a":  [1, 2]}', '{"a": [1,2]}', '{ "a": []}', '{"a": []} ']),
        ({"disable_any_whitespace": True}, '{"a":[1,2]}', ['{"a": [1,2]}']),
        ({"whitespace_pattern": r"[ \n]{1,3}"}, '{\n  "a": [1,2 ]\n}', ['{\n   "a": []}']),
        ({}, '{"a": []}', ['{"a": [], "b": 1}']),
        ({"disable_additional_properties": True}, '{"a": []}', ['{"a": [], "b": 1}']),
    ],
)
def test_json_is_laid_out_as_asked_in_a_schema_and_inside_lark(rig, options, good, bad):
    schema = {"type": "object", "properties": {"a": {"type": "array"}}}
    for structure in {"json": schema}, {"grammar": f"// %json, stop=\nstart: %json {json.dumps(schema)}"}:
        assert [rig.accepts(text, **structure, **options) for text in [good, *bad]] == [True] + [False] * len(bad)


def test_a_bound_that_no_double_holds_is_still_kept(rig):
    schema = INTEGER | {"minimum": -(2**63), "maximum": 2**60 - 1}
    numbers = [-(2**63) - 1, -(2**62), 2**59, 2**60]
    assert [rig.accepts(str(number), json=schema) for number in numbers] == [False, True, True, False]


def test_a_date_is_allowed_just_if_the_calendar_has_it(rig):
    days = [(year, 2, 29) for year in (4, 1900, 2000, 2023, 2024)] + [(0, 1, 1), (1, 1, 1), (2023, 0, 1), (2023, 13, 1)]
    for year, month, day in days + [(2023, month, day) for month in range(1, 13) for day in (0, 28, 30, 31, 32)]:
        exists = year > 0 and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
        assert rig.accepts(f'"{year:04}-{month:02}-{day:02}"', json={"format": "date"}) == exists


def chain(length, link):
    return ref(0) | {"$defs": {str(at): link(ref(at + 1)) for at in range(length)} | {str(length): INTEGER}}


def nested(depth):
    schema = INTEGER
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def rules(name, length):
    return (
        f"start: {name}0\n"
        + "".join(f'{name}{at}: "a" {name}{at + 1}?\n' for at in range(length))
        + f'{name}{length}: "b"'
    )


REFUSED = [
    ("json", '{"type": }', "Expecting value"),
    ("json", "[]", "must be a JSON object"),
    ("json", '{"maximum": NaN}', "JSON|maximum"),
    ("json", {"const": {1}}, "cannot be written as JSON"),
    ("json", {"type": "strng"}, "Invalid type: strng"),
    ("json", {"type": "string", "minLength": 3, "maxLength": 2}, "minLength"),
    ("json", {"$ref": "#"}, "no text satisfies it"),
    ("json", {"$ref": "other.json"}, "nothing is fetched"),
    ("json", {"uniqueItems": True}, "uniqueItems"),
    ("json", {"$schema": "http://json-schema.org/draft-04/schema#", "contains": INTEGER}, "contains"),
    ("json", {"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
    ("json", {"type": "object", "minProperties": 2}, "minProperties"),
    ("json", '{"const": 1e999}', "const"),
    ("json", INTEGER | {"minimum": 10**309}, "minimum"),
    ("json", '{"minimum": 1e99999999999999999999}', "exponent"),
    ("json", {"$ref": "#/$defs/missing"}, "does not exist"),
    ("json", {"properties": []}, "properties must be an object"),
    ("json", {"x-guidance": {"lenient": True}, "not": {}}, "x-guidance"),
    ("json", nested(101), "nested more than 100 deep"),
    ("json", nested(50_000), "nested too deeply"),
    ("json", "[" * 400_000, "nested too deeply"),
    ("json", chain(5000, lambda link: link), "nested too deeply"),
    ("json", {"allOf": [{"anyOf": [{"minimum": at}, {"maximum": at}]} for at in range(40)]}, "too complex"),
    ("json", {"description": "x" * 2_000_000}, "2000000 characters"),
    ("regex", "(secret", "unclosed group"),
    ("regex", "a\\", "backslash"),
    ("regex", r"[^\s\S]", "no text satisfies it"),
    ("regex", "(" * 50_000 + ")" * 50_000, "nested"),
    ("regex", "\ud800", "surrogates"),
    ("choice", [], "one or more strings"),
    ("choice", "ab", "must be a list"),
    ("choice", ["a"] * 20_001, "at most 20000"),
    ("grammar", 'start := "a"', r"1\(8\)"),
    ("grammar", 'start: "a" start', "Too many items"),
    ("grammar", "root ::= other", "'other' not found"),
    ("grammar", "root ::= " + "(" * 50_000, "nested too deeply"),
    ("grammar", "start: " + "(" * 5000 + '"a"' + ")" * 5000, "nested"),
    ("grammar", rules("T", 8000), "too complex"),
    ("grammar", 'start: %json {"x-guidance": {"lenient": true}, "not": {}}', "x-guidance"),
    ("grammar", '%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "%llguidance"),
    ("grammar", '{"grammars": [{"json_schema": {}}]}', r"1\(1\)"),
    ("grammar", 'start: a\na[stop="x"]: /.*/', "stop="),
    ("grammar", "start: A\n%import .file.A", "Unknown"),
    ("grammar", "start: <|unknown|>", "unknown special token"),
    ("json_object", 1, "True or False"),
]


@pytest.mark.parametrize(("kind", "value", "cause"), REFUSED, ids=[f"{kind}-{cause}" for kind, _, cause in REFUSED])
def test_a_bad_structure_is_refused_with_its_cause_and_the_next_is_served(rig, kind, value, cause, capfd, caplog):
    with pytest.raises(ValueError, match=rf"^structured_outputs\.{kind} .*({cause})") as refusal:
        rig.request(**{kind: value})
    assert len(str(refusal.value)) < 600
    assert capfd.readouterr() == ("", "") and not caplog.text
    assert allowed(rig.constraint(regex="x|"), []) == [120, rig.bos, rig.eos]


def test_large_structures_of_real_users_are_within_the_limits(rig):
    wide = {"type": "object", "properties": {f"field{at}": INTEGER for at in range(600)}}
    assert rig.accepts('{"field7": 1, "field599": 2}', json=wide)
    assert rig.accepts("label 9999", choice=[f"label {at}" for at in range(10_000)])
    assert rig.accepts('{"a": ' * 100 + "1" + "}" * 100, json=chain(100, lambda link: record(a=link)))
    assert rig.accepts("aaa", grammar=rules("rule", 100))


def test_the_tools_of_a_large_agent_fit_in_one_grammar(rig):
    described = {"description": "It says at length what this is for. " * 30}
    kinds = [SCHEMAS[name] | described for name in ("person", "timestamps", "uuid", "tags", "nullable")]
    tools = [record(**{f"key{tool}_{at}": kind for at, kind in enumerate(kinds)}) for tool in range(130)]
    calls = [f'"{at}" %json {json.dumps(tool)}' for at, tool in enumerate(tools)]
    constraint = rig.constraint(grammar="start: " + " | ".join(calls))
    assert allowed(constraint, list(b'129{"key12')) == [ord("9")]


def test_a_trial_process_that_has_died_is_replaced(rig):
    rig.request(regex="a")
    for process in list(trial._idle.queue):
        process.kill()
        process.wait()
    assert rig.accepts("b", regex="b")


def test_one_owner_compiles_a_structure_once_and_owners_share_nothing(rig, monkeypatch):
    tried = trial.try_structure
    trials = []
    monkeypatch.setattr(trial, "try_structure", lambda structure: trials.append(structure) or tried(structure))
    monkeypatch.setattr(lexers, "Lexer", lambda *_: pytest.fail("a sequence that has not run has a lexer"))
    for _ in range(300):
        rig.constraint(json=SCHEMAS["person"])
    assert len(trials) == 1
    rig.request(json=SCHEMAS["person"], options={"tenant": "other"})
    assert len(trials) == 2
    rig.validator = replace(rig.validator, cache_scope="salt")
    for salt in "a", "a", "b", None, None:
        rig.request(json=SCHEMAS["person"], options={"cache_salt": salt})
    assert len(trials) == 6


def random_words(seed, count):
    rng = random.Random(seed)
    return SamplingParams(bad_words=["".join(rng.choices("abcdefghij", k=128)) for _ in range(count)])


def test_bad_words_take_a_few_times_the_memory_of_their_tokens(rig):
    params = random_words(0, 200)
    tracemalloc.start()
    request = rig.request(params)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2 * (200 * 2 * 128 * 4)
    assert held < request.constraints[0]().words.size


def test_what_outlives_requests_is_bounded_in_bytes_and_no_tenant_pushes_out_anothers(rig, monkeypatch):
    monkeypatch.setattr(constraints, "KEPT_BYTES", 100_000)
    rig.validator = replace(rig.validator, cache_scope="salt")

    def kept(params, **options):
        return weakref.ref(rig.request(params, options).constraints[0].make.args[0])

    grammar = SamplingParams(structured_outputs=Structured(regex="a"))
    quiet = [kept(params, tenant="quiet", cache_salt="s") for params in (random_words(0, 20), grammar)]
    flood = [kept(random_words(seed, 20), tenant="flood", cache_salt=str(seed)) for seed in range(40)]
    gc.collect(0)
    assert all(reference() for reference in quiet)
    assert [reference() is not None for reference in flood] == [False] * 37 + [True] * 3


def test_bad_words_ban_what_a_search_of_the_whole_list_would(rig):
    rng = random.Random(0)
    words = ["z", " ya", *("".join(rng.choices("abx ", k=rng.randint(1, 4))) + rng.choice("abxy") for _ in range(40))]
    spellings = [list((space + word.lstrip()).encode()) for word in words for space in ("", " ")]
    constraint = rig.constraint(SamplingParams(bad_words=words))
    for _ in range(300):
        answer = rng.choices(b"abxy ", k=rng.randint(0, 6))
        banned = {last for *others, last in spellings if bytes(answer).endswith(bytes(others))}
        assert allowed(constraint, [*answer, 97], len(answer)) == sorted(set(range(rig.eos + 1)) - banned)


def test_a_bad_word_is_banned_in_its_spelling_after_a_space_too(tmp_path):
    family = byte_level()
    family.library.model.ignore_merges = True
    rig = Rig(family, tmp_path)
    banned = set(range(rig.eos + 1)) - set(allowed(rig.constraint(SamplingParams(bad_words=["ab"])), []))
    assert {family.pieces[id] for id in banned} == {b"ab", b" ab"}
    with pytest.raises(ValueError, match="bad_words"):
        rig.request(SamplingParams(bad_words=[" "]))
