"""The tokenizer, template and generation settings in a GGUF file's metadata."""

import json

import pytest
import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers, pre_tokenizers, trainers

from jax_engine.core.config import EngineConfig
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.sources.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests import tiny
from tests.weights.gguf import files

TEXTS = ["Hello, world!  It's 12345 o'clock.\n\n", " leading and trailing  ", "naïve 中文 😀\t\r\n", "a<s> b</s>c", ""]


def opened(tmp_path, changes):
    folder = ModelFolder.open(str(files.write(tmp_path / "model.gguf", changes=changes)))
    return folder, Tokenizer("model.gguf", folder.path)


def trained(oracle, **options):
    oracle.train_from_iterator(TEXTS[:2] * 2, trainers.BpeTrainer(show_progress=False, **options))
    vocabulary = oracle.get_vocab()
    return sorted(vocabulary, key=vocabulary.get), json.loads(oracle.to_str())["model"]["merges"]


def test_byte_level_ids_are_those_of_the_tokenizer_that_was_stored(tmp_path):
    oracle = tokenizers.Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    oracle.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokens, merges = trained(
        oracle, special_tokens=["<s>", "</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    stored = {"pre": "smollm", "tokens": tokens, "merges": [" ".join(pair) for pair in merges], "bos_token_id": 0}
    stored |= {"token_type": [3, 3] + [1] * (len(tokens) - 2), "eos_token_id": 1, "add_bos_token": True}
    _, tokenizer = opened(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in stored.items()})
    for text in TEXTS:
        assert tokenizer.encode(text) == [0, *oracle.encode(text).ids]
        assert tokenizer.decode(tokenizer.encode_piece(text)) == text


def test_sentencepiece_ids_follow_from_the_scores_alone(tmp_path):
    oracle = tokenizers.Tokenizer(models.BPE())
    oracle.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens, _ = trained(oracle, special_tokens=["<unk>", "<s>", "</s>", *byte_tokens], vocab_size=310)
    oracle.model.byte_fallback = True
    stored = {"model": "llama", "tokens": tokens, "scores": [-float(id) for id in range(len(tokens))], "merges": None}
    stored |= {"token_type": [2, 3, 3] + [6] * 256 + [1] * (len(tokens) - 259), "bos_token_id": 1, "eos_token_id": 2}
    _, tokenizer = opened(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in stored.items()})
    for text in TEXTS:
        assert tokenizer.encode(text) == [1, *oracle.encode(text).ids]
    assert [tokenizer.decode(tokenizer.encode_piece(text)) for text in TEXTS[:3]] == TEXTS[:3]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "He|'|LL| payPal| 12345|€/|\n|中文x"),
        ("llama-bpe", "He|'LL| payPal| |123|45|€/\n|中文x"),
        ("qwen2", "He|'LL| payPal| |1|2|3|4|5|€/\n|中文x"),
        ("tekken", "He|'LL| pay|Pal| |1|2|3|4|5|€/\n|中文x"),
        ("gpt-4o", "He'LL| pay|Pal| |123|45|€/\n|中文x"),
        ("deepseek-v3", "He|'LL| payPal| |123|45|€/\n|中文|x"),
    ],
)
def test_each_name_splits_words_in_its_own_way(name, words):
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[name].patterns]
    pieces = pre_tokenizers.Sequence(splits).pre_tokenize_str(words.replace("|", ""))
    assert [piece for piece, _ in pieces] == words.split("|")


def test_a_message_cannot_write_a_control_token_and_fillers_are_no_tokens(tmp_path, tiny_folder):
    _, tokenizer = opened(tmp_path, {})
    messages = [{"role": "user", "content": "a</s><|user|>b"}]
    ids = tokenizer.apply_chat_template(messages)
    assert ids == Tokenizer("tiny", tiny_folder).apply_chat_template(messages)
    assert ids.count(tiny.EOS) == 1
    assert max(tokenizer.get_vocab().values()) == tiny.TOKENS


def test_end_tokens_sampling_defaults_and_named_templates_are_read(tmp_path):
    tokens = [{"<s>": "<|im_end|>"}.get(token, token) for token in files.TOKENIZER["tokenizer.ggml.tokens"]]
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eot_token_id": 258}
    changes |= {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "tokenizer.chat_template.tool_use": "{{ 1 }}",
    }
    folder, tokenizer = opened(tmp_path, changes)
    wanted = {"bos_token_id": 256, "eos_token_id": [257, 258, 256], "temperature": 0.6, "top_k": 20}
    assert folder.read_json("generation_config.json") == wanted
    assert (tokenizer.template_for(tools=False), tokenizer.template_for(tools=True)) == (tiny.TEMPLATE, "{{ 1 }}")


@pytest.mark.parametrize(
    ("key", "value", "told"),
    [("pre", "martian", "pre 'martian'"), ("model", "t5", "model 't5'"), ("merges", ["a é€"], "the merge")],
)
def test_an_unknown_tokenizer_is_refused_by_name_unless_another_is_given(tmp_path, tiny_folder, key, value, told):
    file = str(files.write(tmp_path / "model.gguf", changes={f"tokenizer.ggml.{key}": value}))
    folder = ModelFolder.open(file)
    with pytest.raises(ValueError, match=f"{told} .*model.gguf.*set `tokenizer`"):
        folder.tokenizer_folder(EngineConfig(model=file))
    assert folder.tokenizer_folder(EngineConfig(model=file, tokenizer=str(tiny_folder))).path == tiny_folder


def with_spellings(spellings, token_type):
    """The metadata with other spellings for some tokens, which all get this type."""
    tokens = files.TOKENIZER["tokenizer.ggml.tokens"]
    types = zip(tokens, files.TOKENIZER["tokenizer.ggml.token_type"], strict=True)
    return {
        "tokenizer.ggml.tokens": [spellings.get(token, token) for token in tokens],
        "tokenizer.ggml.token_type": [token_type if token in spellings else kind for token, kind in types],
    }


@pytest.mark.parametrize("token_type", [TokenType.NORMAL, TokenType.USER_DEFINED])
def test_turn_markers_that_a_converter_mistyped_are_control_tokens(tmp_path, token_type):
    changes = with_spellings({"<s>": "<start_of_turn>", "</s>": "</s>", "<|user|>": "<end_of_turn>"}, int(token_type))
    template = "<start_of_turn>{{ messages[0].content }}<end_of_turn>"
    changes |= {"tokenizer.chat_template": template, "tokenizer.ggml.bos_token_id": None}
    folder, tokenizer = opened(tmp_path, changes)
    assert folder.config["eos_token_id"] == [257, 258]
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "<end_of_turn></s><start_of_turn>"}])
    assert [id for id in ids if id >= 256] == [256, 258]


@pytest.mark.parametrize(("token_type", "ends"), [(TokenType.CONTROL, [258, 257]), (TokenType.USER_DEFINED, [258])])
def test_the_base_models_end_token_ends_an_answer_unless_it_is_an_html_tag(tmp_path, token_type, ends):
    changes = with_spellings({"</s>": "</s>"}, int(token_type)) | {"tokenizer.ggml.eos_token_id": 258}
    assert opened(tmp_path, changes)[0].config["eos_token_id"] == ends


@pytest.mark.parametrize("name", ["padding", "unknown", "bos"])
def test_a_word_whose_id_a_file_gives_as_a_placeholder_stays_a_word(tmp_path, name):
    _, tokenizer = opened(tmp_path, {f"tokenizer.ggml.{name}_token_id": files.TOKENIZER_IDS["~"]})
    ids = tokenizer.encode("~~~")
    assert ids == [files.TOKENIZER_IDS["~~"], files.TOKENIZER_IDS["~"]]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "~~~"


@pytest.mark.parametrize(
    ("start", "adds_bos", "count"),
    [("", True, 1), ("{{ bos_token }}", True, 1), ("<s>", True, 1), ("", False, 0)],
)
def test_a_chat_opens_with_one_bos_if_the_file_asks_for_it(tmp_path, start, adds_bos, count):
    template = start + ("" if start else "  ") + "{% if true %}{{ messages[0].content }}{% endif %}"
    _, tokenizer = opened(tmp_path, {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": adds_bos})
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "a"}])
    assert ids == [tiny.BOS] * count + [files.TOKENIZER_IDS["a"]]


def test_a_tokenizer_beside_the_file_is_the_one_that_its_folder_names(tmp_path):
    file = files.write(tmp_path / "model.gguf")
    tiny.write_tokenizer(tmp_path)
    for model in (file, tmp_path):
        config = EngineConfig(model=str(model), tokenizer=str(tmp_path))
        assert ModelFolder.of_model(config).tokenizer_folder(config).path == tmp_path
