import numpy as np
import pytest

from jax_engine.text.tokenizer import Tokenizer
from tests.text.families import byte_level, sentencepiece


@pytest.fixture
def tokenizer(tmp_path):
    return byte_level().load(tmp_path)


def test_encoding_adds_the_bos_unless_told_not_to(tokenizer):
    assert tokenizer.encode("hi") == [tokenizer.bos_token_id, *b"hi"]
    assert tokenizer.encode("hi</s>", add_special_tokens=False) == [*b"hi", tokenizer.eos_token_id]


def test_truncation_and_padding_stored_in_the_file_are_ignored(tmp_path):
    family = byte_level()
    family.library.enable_truncation(2)
    family.library.enable_padding(length=9)
    assert family.load(tmp_path).encode("hello", add_special_tokens=False) == list(b"hello")


@pytest.mark.parametrize("text", ["a\ud800", b"a", None, ("a", "b")], ids=ascii)
def test_only_valid_unicode_is_encoded(tokenizer, text):
    with pytest.raises(ValueError, match="valid Unicode"):
        tokenizer.encode(text)


@pytest.mark.parametrize("ids", [104, [104], np.int32(104), np.array([104]), np.array(104)], ids=repr)
def test_decoding_takes_an_id_a_list_or_an_array(tokenizer, ids):
    assert tokenizer.decode(ids) == "h"


@pytest.mark.parametrize("ids", [[-100], [2**32], [1.5], "h"], ids=repr)
def test_decoding_refuses_what_is_not_an_id(tokenizer, ids):
    with pytest.raises(ValueError, match="token_ids"):
        tokenizer.decode(ids)


def test_a_tokens_own_text_keeps_its_leading_space(tmp_path):
    tokenizer = sentencepiece().load(tmp_path)
    assert [tokenizer.token_text(tokenizer.get_vocab()[name]) for name in ("ab", "▁ab", "</s>")] == [
        "ab",
        " ab",
        "</s>",
    ]


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        Tokenizer("m", tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a valid"):
        Tokenizer("m", tmp_path)
