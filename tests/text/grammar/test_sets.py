"""Sets of strings, on a vocabulary whose tokens straddle quotes. The oracle is jsonschema."""

import json
import random
from array import array
from itertools import product

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel
from tokenizers import Tokenizer as Library
from tokenizers import decoders, models, pre_tokenizers

from jax_engine import InvalidRequestError, StructuredOutputsParams
from jax_engine.core.events import ToolCall
from jax_engine.core.limits import Limits
from jax_engine.core.plan import pack_bits
from jax_engine.core.request.structure import check_structure
from jax_engine.text.constraints import TextCompiler
from jax_engine.text.conversation import Conversation
from jax_engine.text.tools.answer_format import answer_format
from tests.text.families import Family, byte_level
from tests.text.grammar.schemas import STRING, many, record, text
from tests.text.tools.answers import FAMILIES, function

STRADDLING = ['a"', '""', '",', '", "', '","', ' "', ' "a"', ', "a"', '"a"', '["', '["",""', 'a","a"', '"]', '\\""']
PIECES = [bytes([byte]) for byte in range(256)] + [piece.encode() for piece in STRADDLING]
EOS = len(PIECES) + 1


class Post(BaseModel):
    tags: set[str]
    words: list[str]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    letters = byte_level().library.id_to_token  # Each byte is its own id.
    library = Library(models.BPE({"".join(map(letters, piece)): id for id, piece in enumerate(PIECES)}, []))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    library.add_special_tokens(["<s>", "</s>"])
    return Family(library, PIECES, False).load(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def compiled(tokenizer):
    limits = Limits(EOS + 1, pack_bits(range(EOS + 1), EOS + 1), 4096, 1, 1, 0, 16, 256)
    compiler = TextCompiler(tokenizer, limits, frozenset([EOS]))
    return lambda structure: compiler.grammar(check_structure(structure), "", 0, frozenset([EOS]))


def allowed(constraint, tokens):
    mask = constraint.allowed(array("i", tokens), len(tokens))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def can_write(constraint, answer):
    """Tries every way to split the answer into tokens. One constraint serves them all, as it does for drafts."""
    pending = [([], answer.encode())]
    tried = set()
    while pending:
        tokens, left = pending.pop()
        constraint.rewind(0)
        following = allowed(constraint, tokens)
        if not left and EOS in following:
            return True
        for token in following:
            if token < len(PIECES) and left.startswith(PIECES[token]) and (len(left), token) not in tried:
                tried.add((len(left), token))
                pending.append(([*tokens, token], left.removeprefix(PIECES[token])))
    return False


@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":")])
def test_a_set_takes_any_strings_in_any_order_but_none_twice(compiled, separators):
    structure = StructuredOutputsParams(json=many(STRING, uniqueItems=True), disable_any_whitespace="," in separators)
    constraint = compiled(structure)()
    strings = ["", "a", "aa", '"', "\\", "é", 'a", "a']
    for items in [*product(strings, repeat=2), *product(strings[:3], repeat=3)]:
        answer = json.dumps(items, ensure_ascii=False, separators=separators)
        assert can_write(constraint, answer) == (len(set(items)) == len(items)), answer
    assert not can_write(constraint, separators[0].join(['["a"', r'"\u0061"]']))


def test_a_list_beside_a_set_may_repeat(compiled):
    constraint = compiled(StructuredOutputsParams(json=Post))()
    assert can_write(constraint, '{"tags": ["words", "a"], "words": ["a", "a", "", ""]}')
    assert not can_write(constraint, '{"tags": ["a", "b", "a"], "words": []}')


def test_a_model_that_likes_to_repeat_itself_always_has_a_token_and_obeys_the_schema(compiled):
    schema = record(a=many(many(text(minLength=1), uniqueItems=True, minItems=3, maxItems=4), minItems=1, maxItems=2))
    make = compiled(StructuredOutputsParams(json=schema))
    liked = {*b'a"],\\', *range(256, len(PIECES))}
    for seed in range(30):
        rng = random.Random(seed)
        constraint = make()
        tokens = []
        while EOS not in (following := allowed(constraint, tokens)):
            tokens.append(rng.choice([token for token in following if token in liked] or following))
        jsonschema.validate(json.loads(b"".join(PIECES[token] for token in tokens)), schema)


@pytest.mark.parametrize("name", ["hermes", "qwen xml", "lfm2"])
def test_a_strict_tool_may_take_a_set(compiled, tokenizer, name):
    format = FAMILIES[name].format
    conversation = Conversation(messages=[], tools=[function("post", Post.model_json_schema(), strict=True)])
    constraint = compiled(answer_format(format, conversation, None, "", "", tokenizer).structure)()

    def says(*tags):
        call = format.tool_calls.write([ToolCall("post", json.dumps({"tags": tags, "words": []}))])
        return can_write(constraint, f'With "a", "a" I {call}')

    assert says("a", "b") and not says("a", "a")


def test_gemmas_notation_refuses_a_set_of_strings_by_name(compiled, tokenizer):
    conversation = Conversation(messages=[], tools=[function("post", Post.model_json_schema(), strict=True)])
    with pytest.raises(InvalidRequestError, match=r"uniqueItems.*#/properties/tags"):
        compiled(answer_format(FAMILIES["gemma"].format, conversation, None, "", "", tokenizer).structure)
