"""How each byte-level tokenizer splits a text into words. A GGUF file holds only a name for that."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    """What a value of tokenizer.ggml.pre stands for."""

    patterns: tuple[str, ...]  # Each in turn splits the pieces further.
    ignores_merges: bool = False  # A word that is in the vocabulary is one token, whatever the merges would make of it.
    composes: bool = False  # The text is normalised to NFC first.
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _words(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _words_by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_CHINESE_OR_JAPANESE = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_GPT4 = PreTokenizer((_words(_THREE_DIGITS),))

_NAMES = {
    PreTokenizer((_GPT2_WORDS,)): ("gpt-2", "phi-2", "granite-docling"),
    PreTokenizer((_DIGIT, _GPT2_WORDS)): ("smollm", "starcoder", "refact"),
    _GPT4: ("dbrx", "smaug-bpe", "chatglm-bpe"),
    replace(_GPT4, ignores_merges=True): ("glm4", "glm5"),
    replace(_GPT4, ignores_merges=True, adds_bos=True): ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"),
    PreTokenizer((_words(_DIGIT),), composes=True): ("qwen2", "deepseek-r1-qwen"),
    PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True): ("qwen35",),
    PreTokenizer((_words_by_case(_DIGIT),), ignores_merges=True, adds_bos=True): ("tekken", "pixtral"),
    PreTokenizer((_words_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),)): ("gpt-4o", "llama4"),
    PreTokenizer((_THREE_DIGITS, _CHINESE_OR_JAPANESE, _DEEPSEEK_WORDS)): ("deepseek-v3",),
}
PRE_TOKENIZERS = {name: pre_tokenizer for pre_tokenizer, names in _NAMES.items() for name in names}
