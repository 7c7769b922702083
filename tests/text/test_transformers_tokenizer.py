"""The tokenizer that scripts get. Truncation and padding are judged by the tokenizers library."""

import numpy as np
import pytest

from jax_engine import InvalidRequestError
from jax_engine.text.transformers_tokenizer import TransformersTokenizer
from tests.text.families import trained

TEXTS = ["the river rose, and the café", "a", ""]


@pytest.fixture(params=["byte level", "sentencepiece"])
def pair(request, tmp_path):
    family = trained(request.param)
    family.load(tmp_path, chat_template="{% for m in messages %}<s>{{ m.content }}{% endfor %}")
    return TransformersTokenizer("small", tmp_path), family.library


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_call_truncates_and_pads_as_the_library_does(pair, side):
    tokenizer, library = pair
    assert tokenizer(TEXTS[0]).input_ids == library.encode(TEXTS[0]).ids
    assert tokenizer(TEXTS)["input_ids"] == [encoding.ids for encoding in library.encode_batch(TEXTS)]
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = tokenizer.truncation_side = side
    library.enable_truncation(4, direction=side)
    library.enable_padding(direction=side, pad_id=library.token_to_id("</s>"))
    expected = library.encode_batch(TEXTS)
    found = tokenizer(TEXTS, padding=True, truncation=True, max_length=4, return_tensors="np")
    assert found.input_ids.tolist() == [encoding.ids for encoding in expected]
    assert found.attention_mask.tolist() == [encoding.attention_mask for encoding in expected]
    assert tokenizer.encode(TEXTS[0], truncation=True, max_length=4) == expected[0].ids
    assert tokenizer.batch_decode(found.input_ids, True) == library.decode_batch(found.input_ids.tolist())


def test_tokens_and_ids_convert_both_ways(pair):
    tokenizer, library = pair
    encoding = library.encode(TEXTS[0])
    assert tokenizer.convert_ids_to_tokens(np.array(encoding.ids)) == encoding.tokens
    assert tokenizer.convert_ids_to_tokens(encoding.ids, True) == tokenizer.tokenize(TEXTS[0]) == encoding.tokens[1:]
    assert tokenizer.convert_tokens_to_ids(encoding.tokens) == encoding.ids
    assert tokenizer.convert_ids_to_tokens(tokenizer.convert_tokens_to_ids("</s>")) == "</s>"
    assert tokenizer.convert_tokens_to_ids("no such token") is None
    assert tokenizer.convert_tokens_to_string(encoding.tokens[1:]) == TEXTS[0]
    assert len(tokenizer) == len(library.get_vocab()) == tokenizer.vocab_size + 2


def test_a_template_applies_to_a_list_of_conversations(pair):
    tokenizer, library = pair
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    assert tokenizer.apply_chat_template(chats, tokenize=False) == ["<s>a", "<s>b"]
    expected = library.encode("<s>a", add_special_tokens=False).ids
    assert tokenizer.apply_chat_template(chats[0], return_dict=True).input_ids == expected


def test_an_option_that_we_lack_is_refused_by_name(pair):
    tokenizer, _ = pair
    for name, value in {
        "return_tensors": "pt",
        "text_pair": "b",
        "return_offsets_mapping": True,
        "padding": True,
    }.items():
        with pytest.raises(InvalidRequestError) as refusal:
            tokenizer("a", **{name: value})
        assert refusal.value.field == name
