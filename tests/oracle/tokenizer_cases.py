"""Tokenizer folders in each spelling that transformers reads. write_tokenizers.py records what it makes of them."""

import json
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

GOLDEN = Path(__file__).parent / "goldens" / "tokenizers.json"
TEXTS = ["a b", " ab 12", "e\u0301 ba", "<s>a</s> b <turn> a", "a <end> b<new>a<more> <|endoftext|> <unk>"]
ENCODER_TEXTS = ["Ab \u00e9 a\u4e2db  12 ", ("a", "b b")]
SPECIALS = ["<s>", "</s>", "<unk>", "<|endoftext|>"]
GEMMA_SPECIALS = ["<bos>", "<eos>", "<pad>", "<mask>"]
BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
MERGES = [("a", "b"), ("1", "2")]


def _finished(library, specials):
    library.add_special_tokens(specials)
    library.add_tokens([AddedToken("<end>", special=False, normalized=False)])
    opening = [("<s>", library.token_to_id("<s>"))]
    library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=opening)
    return library


def byte_level():
    """It differs from each class's own pipeline: it has no word boundaries, and takes `ba` without a merge."""
    merges = [*MERGES, ("Ġ", "a")]
    spellings = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "ba"]
    library = Tokenizer(models.BPE({text: id for id, text in enumerate(spellings)}, merges, ignore_merges=True))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.decoder = decoders.ByteLevel()
    return _finished(library, SPECIALS)


def sentencepiece(specials=SPECIALS):
    """In the form that Llama 2's was converted to."""
    merges = [*MERGES, ("▁", "a"), ("▁", "b")]
    spellings = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab12", *map("".join, merges)]
    library = Tokenizer(models.BPE({text: id for id, text in enumerate(spellings)}, merges, byte_fallback=True))
    library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    library.decoder = decoders.Sequence(steps)
    return _finished(library, specials)


def wordpiece():
    """It keeps the case, and adds no tokens around a text."""
    spellings = [*BERT_SPECIALS, *"abe12<>/A\u00e9", "##b", "##a", "##2", "\u4e2d"]
    library = Tokenizer(models.WordPiece({text: id for id, text in enumerate(spellings)}, unk_token="[UNK]"))
    library.pre_tokenizer = pre_tokenizers.Whitespace()
    library.add_special_tokens(BERT_SPECIALS)
    return library


def unigram():
    """It keeps a text's last space. Its character map replaces only A, with b."""
    spellings = [*ROBERTA_SPECIALS, *"▁abe12", "▁a", "▁b", "ab"]
    library = Tokenizer(models.Unigram([(text, -1.0) for text in spellings], unk_id=3))
    trie = np.zeros(512, "<u4")
    trie[[0, 256 ^ ord("A"), 256]] = 256 << 10, ord("A") << 10 | 1 << 8 | ord("A"), 1 << 31
    character_map = normalizers.Precompiled(trie.nbytes.to_bytes(4, "little") + trie.tobytes() + b"b\0")
    library.normalizer = normalizers.Sequence([character_map, normalizers.Replace("1", "2")])
    library.pre_tokenizer = pre_tokenizers.Metaspace()
    library.add_special_tokens(ROBERTA_SPECIALS)
    return library


def token(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "single_word": False} | flags


def typed(content, **flags):
    return token(content, **flags) | {"__type": "AddedToken"}


STORED = {260 + index: token(text, special=True) for index, text in enumerate(SPECIALS)}
STORED |= {264: token("<end>", special=False)}
NEXT = 265  # the first free id of `byte_level`
TURN = token("<turn>", special=True)
MAP, ADDED, TOOL_USE = "special_tokens_map.json", "added_tokens.json", "additional_chat_templates/tool_use.jinja"
NAMED_TEMPLATES = [{"name": "default", "template": "{{ 1 }}"}, {"name": "tool_use", "template": "{{ 2 }}"}]


def case(files=None, library=byte_level, family="llama", **settings):
    return library, {"config.json": {"model_type": family}, "tokenizer_config.json": settings, **(files or {})}


def llama(family="llama", **settings):
    return case(library=sentencepiece, family=family, tokenizer_class="LlamaTokenizer", **settings)


CASES = {
    "a marker only in added_tokens_decoder": case(added_tokens_decoder=STORED | {NEXT: TURN}),
    "a marker that strips spaces": case(added_tokens_decoder={NEXT: TURN | {"lstrip": True, "rstrip": True}}),
    "an ordinary added token": case(added_tokens_decoder={NEXT: token("<turn>", special=False)}),
    "a gap in the declared ids": case(added_tokens_decoder={NEXT + 5: TURN, NEXT + 2: token("<new>")}),
    "flags that differ from tokenizer.json": case(
        added_tokens_decoder={264: token("<end>", special=True, rstrip=True)}
    ),
    "a named token declared as ordinary": case(added_tokens_decoder={NEXT: token("<turn>")}, eos_token="<turn>"),
    "a named token stored as ordinary": case(eos_token="<end>"),
    "named tokens that the vocabulary lacks": case(pad_token="<new>", eos_token=typed("<turn>", lstrip=True)),
    "a named token in the plain vocabulary": case(pad_token="ab"),
    "a model's own names": case(eot_token="<turn>", image_token=typed("<new>"), add_bos_token=False),
    "extra tokens by name": case(extra_special_tokens={"eot_token": "<turn>", "marker": "<new>"}, eot_token="<more>"),
    "extra tokens in a list": case(extra_special_tokens=["<turn>"], additional_special_tokens=["<new>"]),
    "additional tokens": case(additional_special_tokens=["<turn>", "<end>"], extra_special_tokens={}),
    "additional tokens beside named ones": case(
        additional_special_tokens=["<turn>"], extra_special_tokens={"eot_token": "<new>"}
    ),
    "the map has extra tokens by name": case({MAP: {"extra_special_tokens": {"eot_token": "<new>"}}}, eot_token="</s>"),
    "grouped names": case(model_specific_special_tokens={"eot_token": "<turn>"}),
    "the map overrules the settings": case({MAP: {"eos_token": token("<turn>", rstrip=True)}}, eos_token="</s>"),
    "the map unsets a token": case({MAP: {"bos_token": None}}, bos_token="<s>"),
    "the map has a model's own names": case({MAP: {"eot_token": "<new>", "boi_token": "<more>"}}, eot_token="<turn>"),
    "the map has additional tokens": case({MAP: {"additional_special_tokens": ["<turn>"]}}),
    "both have additional tokens": case(
        {MAP: {"additional_special_tokens": ["<turn>"]}}, additional_special_tokens=["<new>"]
    ),
    "both have extra tokens": case({MAP: {"extra_special_tokens": ["<turn>"]}}, extra_special_tokens=["<new>"]),
    "added_tokens.json": case({ADDED: {"<new>": NEXT + 1, "<turn>": NEXT, "<more>": 264}}, eos_token="<turn>"),
    "added_tokens_decoder silences the older files": case(
        {MAP: {"eos_token": "<turn>", "pad_token": "<unk>"}, ADDED: {"<new>": NEXT}},
        eos_token="</s>",
        added_tokens_decoder=STORED,
    ),
    "tokenizer.json decides on the BOS and EOS": llama(add_bos_token=False, add_eos_token=True),
    "split_special_tokens": case(split_special_tokens=True),
    "clean_up_tokenization_spaces": case(clean_up_tokenization_spaces=True),
    "Llama's class": llama(),
    "Llama's class as legacy": llama(legacy=True),
    "Llama's class with no space": llama(add_prefix_space=False),
    "Llama's class on bytes": case(tokenizer_class="LlamaTokenizerFast"),
    "Llama's class for Mistral": llama("mistral"),
    "Llama's class for Phi-3": llama("phi3", legacy=False),
    "Llama's class for Qwen2": case(family="qwen2", tokenizer_class="LlamaTokenizerFast"),
    "the class in config.json": case(
        {"config.json": {"model_type": "llama", "tokenizer_class": "LlamaTokenizer"}}, sentencepiece
    ),
    "GPT-2's class": case(family="gpt2"),
    "GPT-2's class with a space": case(tokenizer_class="GPT2Tokenizer", add_prefix_space=True, bos_token=None),
    "GPT-2's class for Granite": case(family="granite", tokenizer_class="GPT2Tokenizer"),
    "GPT-NeoX's class": case(tokenizer_class="GPTNeoXTokenizer", pad_token=None),
    "Qwen's class": case(family="qwen3", additional_special_tokens=["<end>"], eos_token=typed("<turn>", lstrip=True)),
    "Qwen's class with a shorter list": case(family="qwen3", added_tokens_decoder=dict(list(STORED.items())[:4])),
    "no class for Qwen3": case(family="qwen3", tokenizer_class="PreTrainedTokenizerFast"),
    "Gemma's class": case(library=lambda: sentencepiece(SPECIALS + GEMMA_SPECIALS), family="gemma3_text"),
    "templates in a list": case(chat_template=NAMED_TEMPLATES),
    "templates in an object": case(chat_template={"default": "{{ 1 }}", "rag": "{{ 2 }}"}),
    "a template file over the settings": case({"chat_template.jinja": "{{ 3 }}"}, chat_template=NAMED_TEMPLATES),
    "template files": case({"chat_template.jinja": "{{ 3 }}", TOOL_USE: "{{ 4 }}"}),
    "only an additional template file": case({TOOL_USE: "{{ 4 }}"}, chat_template="{{ 1 }}"),
    "a processor's template": case({"chat_template.json": {"chat_template": "{{ 5 }}"}}, chat_template="{{ 1 }}"),
}

ENCODER_CASES = {
    "BERT's class": case(library=wordpiece, family="bert"),
    "BERT's class with case": case(library=wordpiece, family="bert", do_lower_case=False, tokenize_chinese_chars=False),
    "BERT's class with accents": case(library=wordpiece, family="bert", strip_accents=False, sep_token="[MASK]"),
    "RoBERTa's class": case(family="roberta", add_prefix_space=True, pad_token="<new>", mask_token="<more>"),
    "XLM-RoBERTa's class": case(library=unigram, family="xlm-roberta"),
    "XLM-RoBERTa's class for BERT": case(
        library=unigram, family="bert", tokenizer_class="XLMRobertaTokenizer", add_prefix_space=False
    ),
}
CASES |= ENCODER_CASES


def write(folder, library, files):
    library().save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def behaviour(backend, named_tokens, templates):
    """What a user can see of a tokenizer."""
    ids = [backend.encode(text).ids for text in TEXTS]
    return {
        "ids": ids,
        "texts": [backend.decode(each, skip_special_tokens=True) for each in ids],
        "special": sorted(id for id, added in backend.get_added_tokens_decoder().items() if added.special),
        "named_tokens": named_tokens,
        "templates": templates,
    }


def encoder_behaviour(backend):
    """An encoder also takes pairs, and token types."""
    return [[encoding.ids, encoding.type_ids] for encoding in backend.encode_batch(ENCODER_TEXTS)]
