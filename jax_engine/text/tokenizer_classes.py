"""Reproduces transformers' tokenizer classes.

Most of them take only the vocabulary from tokenizer.json, and set their own normaliser, pre-tokeniser and decoder. We
must do the same to get the same tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Settings = Mapping[str, Any]  # the contents of tokenizer_config.json
Vocabulary = Literal["bytes", "sentencepiece", "wordpiece", "unigram"]  # The first two are BPE.

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _gpt2(backend: Tokenizer, settings: Settings) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


def _gpt_neox(backend: Tokenizer, settings: Settings) -> None:
    _gpt2(backend, settings)
    backend.normalizer = normalizers.NFC()


def _qwen2(backend: Tokenizer, settings: Settings) -> None:
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    backend.decoder = decoders.ByteLevel()


def _sentencepiece_decoder(drops_first_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if drops_first_space else steps)


def _llama(backend: Tokenizer, settings: Settings) -> None:
    """A legacy tokenizer puts a space after each special token, as well as at the start of the text."""
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never"
    if adds_space:
        scheme = "always" if settings.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    backend.decoder = _sentencepiece_decoder(adds_space)


def _code_llama(backend: Tokenizer, settings: Settings) -> None:
    _llama(backend, {**settings, "legacy": False})
    backend.decoder = _sentencepiece_decoder(True)


def _gemma(backend: Tokenizer, settings: Settings) -> None:
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    backend.decoder = _sentencepiece_decoder(False)


def _bert(backend: Tokenizer, settings: Settings) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=None if settings.get("strip_accents") is None else bool(settings["strip_accents"]),
        lowercase=bool(settings.get("do_lower_case", True)),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()


def _xlm_roberta(backend: Tokenizer, settings: Settings) -> None:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(_SPACE, scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(words)
    backend.decoder = decoders.Metaspace(_SPACE, scheme)


def _character_map(stored: Tokenizer) -> normalizers.Normalizer | None:
    """SentencePiece's own table of replacements, without the steps that tokenizer.json puts around it."""
    steps: Any = stored.normalizer if isinstance(stored.normalizer, normalizers.Sequence) else [stored.normalizer]
    return next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)


@dataclass(frozen=True)
class TokenizerClass:
    """The ways in which one of transformers' classes overrides tokenizer.json."""

    set_steps: Callable[[Tokenizer, Settings], None]
    vocabulary: Vocabulary
    default_tokens: Mapping[str, str]
    # Its templates for one text and for a pair, in which tokens go by their names. With None, tokenizer.json decides.
    frames: tuple[str, str] | None = None
    resets_special_tokens: bool = False  # Declared tokens all become special, and lose flags such as lstrip.

    def rebuild(self, stored: Tokenizer, settings: Settings) -> Tokenizer:
        """Builds this class's tokenizer around the stored vocabulary. The result has no added tokens yet."""
        model = stored.model
        if isinstance(model, models.BPE):
            model.dropout = None
            model.ignore_merges = False
            model.byte_fallback = self.vocabulary == "sentencepiece"
        backend = Tokenizer(model)
        if self.vocabulary == "unigram":
            backend.normalizer = _character_map(stored)
        backend.post_processor = stored.post_processor
        self.set_steps(backend, settings)
        return backend


_END = "<|endoftext|>"
_GPT2_TOKENS = {"bos_token": _END, "eos_token": _END, "unk_token": _END}
_QWEN_TOKENS = {"eos_token": _END, "unk_token": _END, "pad_token": _END}
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING_TOKENS = {f"{part}_token": f"{_SPACE}<{part[:3].upper()}>" for part in ("prefix", "middle", "suffix", "eot")}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {
    "sep_token": "</s>",
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}

_NO_FRAMES = ("$A", "$A $B:1")
_CODE_LLAMA_FRAMES = ("bos_token $A", "bos_token $A bos_token:1 $B:1")
_BERT_FRAMES = ("cls_token $A sep_token", "cls_token $A sep_token $B:1 sep_token:1")
_ROBERTA_FRAMES = ("cls_token $A sep_token", "cls_token $A sep_token sep_token $B sep_token")
_XLM_ROBERTA_FRAMES = ("bos_token $A eos_token", "bos_token $A eos_token eos_token $B eos_token")

_CLASSES = {
    "BertTokenizer": TokenizerClass(_bert, "wordpiece", _BERT_TOKENS, _BERT_FRAMES),
    "CodeLlamaTokenizer": TokenizerClass(
        _code_llama, "sentencepiece", _LLAMA_TOKENS | _INFILLING_TOKENS, _CODE_LLAMA_FRAMES
    ),
    "GemmaTokenizer": TokenizerClass(_gemma, "sentencepiece", _GEMMA_TOKENS),
    "GPT2Tokenizer": TokenizerClass(_gpt2, "bytes", _GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, "bytes", _GPT2_TOKENS | {"pad_token": "<|padding|>"}, _NO_FRAMES),
    "LlamaTokenizer": TokenizerClass(_llama, "sentencepiece", _LLAMA_TOKENS),
    "Qwen2Tokenizer": TokenizerClass(_qwen2, "bytes", _QWEN_TOKENS, resets_special_tokens=True),
    "RobertaTokenizer": TokenizerClass(_gpt2, "bytes", _ROBERTA_TOKENS, _ROBERTA_FRAMES),
    "XLMRobertaTokenizer": TokenizerClass(_xlm_roberta, "unigram", _ROBERTA_TOKENS, _XLM_ROBERTA_FRAMES),
}

# Both tables are by model_type. A default class applies if the folder names none, and a forced class overrules the one
# that it names.
_DEFAULT_CLASSES = {"gemma3": "GemmaTokenizer", "gemma3_text": "GemmaTokenizer", "gpt2": "GPT2Tokenizer"}
_DEFAULT_CLASSES |= dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer")
_DEFAULT_CLASSES |= {"bert": "BertTokenizer", "roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}
_FORCED_CLASSES = dict.fromkeys(("granite", "granitemoe", "mistral", "mixtral", "phi3"), "TokenizersBackend")
_FORCED_CLASSES |= dict.fromkeys(("glm4_moe", "ministral3", "mistral3"), "TokenizersBackend")
_FORCED_CLASSES |= {"qwen2": "Qwen2Tokenizer"}
_FORCED_CLASSES |= {"granitemoehybrid": "TokenizersBackend"}


def _class_name(settings: Settings, model_config: Mapping[str, Any]) -> str:
    family = str(model_config.get("model_type"))
    auto_map = settings.get("auto_map")
    has_custom_code = "AutoTokenizer" in auto_map if isinstance(auto_map, dict) else bool(auto_map)
    if family in _FORCED_CLASSES and not has_custom_code:
        return _FORCED_CLASSES[family]
    named = settings.get("tokenizer_class") or model_config.get("tokenizer_class") or _DEFAULT_CLASSES.get(family)
    return str(named).removesuffix("Fast")


def default_padding_side(settings: Settings, model_config: Mapping[str, Any]) -> str:
    pads_left = ("CodeLlamaTokenizer", "CohereTokenizer", "GemmaTokenizer", "LlamaTokenizer")
    return "left" if _class_name(settings, model_config) in pads_left else "right"


def _vocabulary(stored: Tokenizer) -> Vocabulary | None:
    if isinstance(stored.model, models.BPE):
        steps = (step for step in (stored.pre_tokenizer, stored.decoder) if step is not None)
        return "bytes" if any(b'"ByteLevel"' in step.__getstate__() for step in steps) else "sentencepiece"
    if isinstance(stored.model, models.WordPiece):
        return "wordpiece"
    return "unigram" if isinstance(stored.model, models.Unigram) else None


def choose_class(stored: Tokenizer, settings: Settings, model_config: Mapping[str, Any]) -> TokenizerClass | None:
    """Returns the class that transformers would use, or None if tokenizer.json is to be used as it is.

    A class that is meant for another kind of vocabulary is ignored, since it would garble every text.
    """
    chosen = _CLASSES.get(_class_name(settings, model_config))
    return chosen if chosen and chosen.vocabulary == _vocabulary(stored) else None
