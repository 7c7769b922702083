"""transformers' tokenizer classes. Most take only the vocabulary from tokenizer.json, and bring the rest themselves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Settings = Mapping[str, Any]  # those of tokenizer_config.json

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
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    backend.decoder = _sentencepiece_decoder(adds_space)


def _code_llama(backend: Tokenizer, settings: Settings) -> None:
    _llama(backend, {**settings, "legacy": False})
    backend.decoder = _sentencepiece_decoder(True)


def _gemma(backend: Tokenizer, settings: Settings) -> None:
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    backend.decoder = _sentencepiece_decoder(False)


@dataclass(frozen=True)
class TokenizerClass:
    """What one class does in place of tokenizer.json."""

    set_steps: Callable[[Tokenizer, Settings], None]
    is_byte_level: bool  # or else it is SentencePiece
    default_tokens: Mapping[str, str]
    opening_tokens: tuple[str, ...] | None = None  # the names of those before a prompt; None leaves it to the file
    resets_special_tokens: bool = False  # Each becomes special, and loses flags such as lstrip.

    def rebuild(self, stored: Tokenizer, settings: Settings) -> Tokenizer:
        """The result has no added tokens yet."""
        model = stored.model
        model.dropout = None
        model.ignore_merges = False
        model.byte_fallback = not self.is_byte_level
        backend = Tokenizer(model)
        backend.post_processor = stored.post_processor
        self.set_steps(backend, settings)
        return backend


_END = "<|endoftext|>"
_GPT2_TOKENS = {"bos_token": _END, "eos_token": _END, "unk_token": _END}
_QWEN_TOKENS = {"eos_token": _END, "unk_token": _END, "pad_token": _END}
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING_TOKENS = {f"{part}_token": f"{_SPACE}<{part[:3].upper()}>" for part in ("prefix", "middle", "suffix", "eot")}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}

_CLASSES = {
    "CodeLlamaTokenizer": TokenizerClass(_code_llama, False, _LLAMA_TOKENS | _INFILLING_TOKENS, ("bos_token",)),
    "GemmaTokenizer": TokenizerClass(_gemma, False, _GEMMA_TOKENS),
    "GPT2Tokenizer": TokenizerClass(_gpt2, True, _GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, True, _GPT2_TOKENS | {"pad_token": "<|padding|>"}, ()),
    "LlamaTokenizer": TokenizerClass(_llama, False, _LLAMA_TOKENS),
    "Qwen2Tokenizer": TokenizerClass(_qwen2, True, _QWEN_TOKENS, resets_special_tokens=True),
}

# By model_type: the class of a folder that names none, and the class that overrules the one named.
_USUAL = {"gemma3_text": "GemmaTokenizer", "gpt2": "GPT2Tokenizer"}
_USUAL |= dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer")
_IMPOSED = dict.fromkeys(("granite", "granitemoe", "mistral", "mixtral", "phi3"), "TokenizersBackend")
_IMPOSED |= {"qwen2": "Qwen2Tokenizer"}


def _class_name(settings: Settings, model_config: Mapping[str, Any]) -> str:
    family = str(model_config.get("model_type"))
    own_code = settings.get("auto_map")
    has_own_code = "AutoTokenizer" in own_code if isinstance(own_code, dict) else bool(own_code)
    if family in _IMPOSED and not has_own_code:
        return _IMPOSED[family]
    named = settings.get("tokenizer_class") or model_config.get("tokenizer_class") or _USUAL.get(family)
    return str(named).removesuffix("Fast")


def choose_class(stored: Tokenizer, settings: Settings, model_config: Mapping[str, Any]) -> TokenizerClass | None:
    """None if tokenizer.json stands as it is. A class for another kind of vocabulary would garble every text."""
    chosen = _CLASSES.get(_class_name(settings, model_config))
    steps = (step for step in (stored.pre_tokenizer, stored.decoder) if step is not None)
    is_byte_level = any(b'"ByteLevel"' in step.__getstate__() for step in steps)
    fits = chosen and isinstance(stored.model, models.BPE) and chosen.is_byte_level == is_byte_level
    return chosen if fits else None
