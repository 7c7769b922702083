import json

import pytest

from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tokenizer_files import read_tokenizer
from tests.oracle import tokenizer_cases as cases

GOLDEN = json.loads(cases.GOLDEN.read_text())
HELLO = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("name", cases.CASES)
def test_a_tokenizer_folder_means_what_it_means_to_transformers(tmp_path, name):
    files = read_tokenizer("m", cases.write(tmp_path, *cases.CASES[name]))
    encoded = {"encoded": cases.encoder_behaviour(files.backend)} if name in cases.ENCODER_CASES else {}
    assert cases.behaviour(*files) | encoded == GOLDEN[name]


def test_a_template_can_write_a_token_by_the_models_own_name_for_it(tmp_path):
    case = cases.case(extra_special_tokens={"eot_token": "<turn>"}, chat_template="{{ eot_token }}")
    assert Tokenizer("m", cases.write(tmp_path, *case)).apply_chat_template(HELLO) == [cases.NEXT]


@pytest.mark.parametrize(("in_settings", "expected"), [(None, "processor's"), ("tokenizer's", "tokenizer's")])
def test_a_processors_template_is_used_only_if_the_tokenizer_has_none(tmp_path, in_settings, expected):
    folder = cases.write(tmp_path, *cases.case(chat_template=in_settings))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "processor's"}))
    assert read_tokenizer("m", folder).templates == {"default": expected}


def test_a_class_for_another_kind_of_vocabulary_leaves_the_file_as_it_is(tmp_path):
    tokenizer = Tokenizer("m", cases.write(tmp_path, *cases.case(family="gemma3_text")))
    assert tokenizer.get_vocab() == cases.byte_level().get_vocab()
    assert tokenizer.encode("a é b") == cases.byte_level().encode("a é b").ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"added_tokens_decoder": []}, "added_tokens_decoder in .* must be an object"),
        ({"added_tokens_decoder": {"first": cases.TURN}}, "must give each token an id, not 'first'"),
        ({"added_tokens_decoder": {"265": {"special": True}}}, "added_tokens_decoder in .* with its content"),
        ({"eos_token": 2}, "eos_token of the tokenizer"),
        ({"additional_special_tokens": "<turn>"}, "additional_special_tokens in .* must be a list"),
        ({"chat_template": [{"name": "default"}]}, "chat_template in .* is malformed"),
    ],
)
def test_malformed_settings_are_refused_naming_the_key(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer("m", cases.write(tmp_path, *cases.case(**settings)))
