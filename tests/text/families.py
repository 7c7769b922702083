"""Small tokenizers of the two families, each with a table of the bytes that its tokens stand for."""

import json
import string
from typing import NamedTuple

from tokenizers import Regex, decoders, models, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Library

from jax_engine.text.tokenizer import Tokenizer

SPECIALS = ["<s>", "</s>"]
WORDS = ["ab", " a", " ab", "b ", "  ", "ba", "é", " €", "\N{REPLACEMENT CHARACTER}"]
CORPUS = [
    "the river rose, and the café was 111 or 2024 feet under\n\n",
    "漢字。 it's user system",
    " " * 40,
    "=" * 40,
    "a" * 9,
]


class Family(NamedTuple):
    """A tokenizer of the tokenizers library, with the bytes of its tokens. `load` gives our own `Tokenizer` for it."""

    library: Library
    pieces: list[bytes]  # by id; ids 0 to 255 are the single bytes, and the last two are SPECIALS
    drops_first_space: bool

    def load(self, folder, **settings):
        self.library.save(str(folder / "tokenizer.json"))
        settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, **settings}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return Tokenizer("small", folder)


def _family(library, pieces, drops_first_space):
    library.add_special_tokens(SPECIALS)
    library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", len(pieces))])
    return Family(library, pieces + [special.encode() for special in SPECIALS], drops_first_space)


def trained(kind):
    """A BPE with real merges and long tokens, which adds <s>. `kind` is "byte level" or "sentencepiece"."""
    library = Library(models.BPE(byte_fallback=True))
    if kind == "byte level":
        words = Regex(r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+")
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        library.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), spelling])
        library.decoder = decoders.ByteLevel()
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        library.decoder = sentencepiece().library.decoder
        alphabet = sorted(set(string.printable) - {" "})
    trainer = trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    library.train_from_iterator(CORPUS, trainer)
    library.add_special_tokens(SPECIALS)
    library.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", library.token_to_id("<s>"))]
    )
    return Family(library, [], kind != "byte level")


def byte_level():
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    straddling = [b"a\xe2", b"\x82\xac", b"\xacb", b"\xac\xf0\x9f"]
    pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS] + straddling
    library = Library(models.BPE({"".join(letters[byte] for byte in piece): id for id, piece in enumerate(pieces)}, []))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    return _family(library, pieces, False)


def sentencepiece():
    words = [*WORDS, " ", "a", "b"]
    spellings = [f"<0x{byte:02X}>" for byte in range(256)] + [word.replace(" ", "▁") for word in words]
    library = Library(models.BPE({spelling: id for id, spelling in enumerate(spellings)}, [], byte_fallback=True))
    library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    library.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return _family(library, [bytes([byte]) for byte in range(256)] + [word.encode() for word in words], True)
