"""Spells the tokenizer in a GGUF file's metadata as tokenizer.json and tokenizer_config.json."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gguf import TokenType

from jax_engine.core import checks
from jax_engine.weights.sources.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

Json = dict[str, Any]

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it
_LONGEST_MERGED_PIECE = 512  # SentencePiece's own limit. Trying every cut of a piece takes the square of its length.
_NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file names only one or two of the tokens that end an answer. As in llama.cpp, the rest are known by their spelling.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),
}
_TURN_MARKERS = {*_END_TOKENS, "<start_of_turn>", "<|im_start|>"}
_BRACKETED = re.compile(r"[<\[]\W*\w.{0,64}[>\]]")
_ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


@dataclass(frozen=True)
class StoredTokenizer:
    """The keys under `tokenizer.` in a file's metadata, which are checked as they are read."""

    metadata: Mapping[str, Any]
    file: str

    def _listed(self, name: str, item_type: type, count: int | None = None) -> list[Any]:
        """A list's items all have one type, so the first speaks for the rest."""
        items = self.metadata.get(f"tokenizer.ggml.{name}")
        is_list = isinstance(items, list) and all(isinstance(item, item_type) for item in items[:1])
        if not isinstance(items, list) or not is_list or count not in (None, len(items)):
            each = "" if count is None else " with an item for each token"
            raise ValueError(f"{self.file} has no list tokenizer.ggml.{name}{each}")
        return items

    def _flag(self, name: str, default: bool) -> bool:
        return bool(self.metadata.get(f"tokenizer.ggml.{name}", default))

    @cached_property
    def _tokens(self) -> list[str]:
        return self._listed("tokens", str)

    @cached_property
    def _types(self) -> list[int]:
        """Files of fine-tunes often list a chat's markers as plain tokens. Those become control tokens here."""
        types: list[int] = [TokenType.NORMAL] * len(self._tokens)
        if "tokenizer.ggml.token_type" in self.metadata:
            types = self._listed("token_type", int, len(self._tokens))
        named = (self._tokens[id] for id in map(self.token_id, ("bos", "eos", "eot", "eom")) if id is not None)
        markers = _TURN_MARKERS | set(filter(_BRACKETED.fullmatch, named))
        return [
            TokenType.CONTROL if token in markers and kind != TokenType.UNUSED else kind
            for token, kind in zip(self._tokens, types, strict=True)
        ]

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        """It leaves out the fillers that the converter makes up for ids that have no token."""
        vocabulary: dict[str, int] = {}
        unused = TokenType.UNUSED.value
        for id, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True)):
            if token and not (kind == unused and token.startswith("[PAD")):
                vocabulary.setdefault(token, id)
        return vocabulary

    @cached_property
    def _added(self) -> dict[str, int]:
        """The tokens that are found in a text before it is split."""
        return {token: id for token, id in self._vocabulary.items() if self._types[id] in _ADDED_TYPES}

    def token_id(self, name: str) -> int | None:
        """The id of a token such as `bos`. A writer may say that there is none with an id that is out of range."""
        id = self.metadata.get(f"tokenizer.ggml.{name}_token_id")
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        return id if type(id) is int and id >= 0 and (not isinstance(tokens, list) or id < len(tokens)) else None

    def _token(self, name: str) -> str | None:
        id = self.token_id(name)
        return self._tokens[id] if id is not None and self._tokens[id] in self._vocabulary else None

    def end_token_ids(self) -> list[int]:
        ids = [self.token_id(name) for name in ("eos", "eot", "eom")]
        if "tokenizer.ggml.tokens" in self.metadata:
            # In harmony, <|end|> ends a message, and more of the answer follows.
            ends = _END_TOKENS - {"<|end|>"} if "<|return|>" in self._added else _END_TOKENS
            ids += [id for token, id in self._added.items() if token in ends]
            # In Gemma's vocabulary, this is HTML's closing tag.
            if "</s>" in self._added and self._types[self._added["</s>"]] == TokenType.CONTROL:
                ids.append(self._added["</s>"])
        return [id for id in dict.fromkeys(ids) if id is not None]

    def _stored_merges(self) -> list[tuple[str, str]]:
        """A merge's first half may itself be a space."""
        cuts = ((merge, merge.find(" ", 1)) for merge in self._listed("merges", str))
        return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins whichever neighbours make the piece with the highest score."""
        scores = self._listed("scores", float, len(self._tokens))
        normal = TokenType.NORMAL.value
        pieces = {token: id for token, id in self._vocabulary.items() if self._types[id] == normal}
        return [
            (piece[:cut], piece[cut:])
            for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]])
            if len(piece) <= _LONGEST_MERGED_PIECE
            for cut in range(1, len(piece))
            if piece[:cut] in pieces and piece[cut:] in pieces
        ]

    @property
    def _pre_tokenizer(self) -> PreTokenizer:
        name = self.metadata.get("tokenizer.ggml.pre", "default")
        if not isinstance(name, str) or name not in PRE_TOKENIZERS:
            raise ValueError(f"tokenizer.ggml.pre {checks.shown(name)} in {self.file} is not supported")
        return PRE_TOKENIZERS[name]

    @property
    def _adds_bos(self) -> bool:
        kind = self.metadata.get("tokenizer.ggml.model")
        if kind == "gemma4":  # Its first files wrongly say no, so llama.cpp overrules them too.
            return True
        return self._flag("add_bos_token", kind != "gpt2" or self._pre_tokenizer.adds_bos)

    def _byte_level(self) -> tuple[Json, Json]:
        """The options of the BPE model, and the steps around it."""
        pre = self._pre_tokenizer
        spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in pre.patterns
        ]
        steps = {
            "normalizer": {"type": "NFC"} if self._flag("normalizer.nfc", pre.composes) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, spelling]},
            "decoder": spelling,
        }
        return {"merges": self._stored_merges(), "ignore_merges": pre.ignores_merges}, steps

    def _sentencepiece(self, merges: list[tuple[str, str]], adds_space: bool) -> tuple[Json, Json]:
        normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._flag("add_space_prefix", adds_space):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        steps = {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
        unknown = self._token("unknown") or ("<unk>" if "<unk>" in self._vocabulary else None)
        return {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": unknown}, steps

    def _post_processor(self) -> Json:
        def around(name: str, is_added: bool) -> list[str]:
            token = self._token(name)
            return [token] if token and is_added else []

        def template(sequence: str) -> list[Json]:
            special = [{"SpecialToken": {"id": token, "type_id": 0}} for token in before + after]
            return [*special[: len(before)], {"Sequence": {"id": sequence, "type_id": 0}}, *special[len(before) :]]

        before = around("bos", self._adds_bos)
        after = around("eos", self._flag("add_eos_token", False))
        ids = {token: {"id": token, "ids": [self._vocabulary[token]], "tokens": [token]} for token in before + after}
        pair = template("A") + template("B")
        return {"type": "TemplateProcessing", "single": template("A"), "pair": pair, "special_tokens": ids}

    def tokenizer_json(self, special: Collection[str], strips_after_markers: bool) -> Json:
        """The two arguments are those of the model's `GgufFamily`."""
        kind = self.metadata.get("tokenizer.ggml.model")
        if kind == "gpt2":
            model, steps = self._byte_level()
        elif kind == "llama":
            model, steps = self._sentencepiece(self._merges_by_score(), adds_space=True)
        elif kind == "gemma4":
            model, steps = self._sentencepiece(self._stored_merges(), adds_space=False)
        else:
            raise ValueError(f"tokenizer.ggml.model {checks.shown(kind)} in {self.file} is not supported")
        for first, second in model["merges"]:
            if not (first in self._vocabulary and second in self._vocabulary and first + second in self._vocabulary):
                raise ValueError(f"the merge {checks.shown([first, second])} in {self.file} is not of its tokens")
        never_strip = ("<unk>", "<s>", "<|endoftext|>")
        added = [
            {
                "id": id,
                "content": token,
                "special": self._types[id] != TokenType.USER_DEFINED or token in special,
                "rstrip": strips_after_markers and kind == "llama" and token not in never_strip,
                **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
            }
            for token, id in self._added.items()
        ]
        return {
            "version": "1.0",
            "added_tokens": added,
            **steps,
            "post_processor": self._post_processor(),
            "model": {"type": "BPE", "vocab": self._vocabulary, **model},
        }

    def _with_bos(self, template: str) -> str:
        """llama.cpp puts BOS before a chat as before any text, so some writers take it out of the template."""
        bos = self._token("bos")
        if not (self._adds_bos and bos and bos in self._added) or "bos_token" in template or bos in template:
            return template
        # Jinja drops the line break after a comment, and the template's own first line is then trimmed as before.
        return "{{ bos_token }}{# The GGUF file asks for this with add_bos_token. #}\n" + template

    def config_json(self) -> Json:
        key = "tokenizer.chat_template"
        templates = {name.removeprefix(f"{key}."): text for name, text in self.metadata.items() if f"{key}." in name}
        if key in self.metadata:
            templates["default"] = self.metadata[key]
        if not all(isinstance(text, str) for text in templates.values()):
            raise ValueError(f"{key} in {self.file} must be text")
        config: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        # Naming a token makes it special. Some files give a placeholder, such as a padding id of 0, which is "!".
        named = {setting: self._token(name) for name, setting in _NAMED_TOKENS.items()}
        config |= {setting: token for setting, token in named.items() if token in self._added}
        templates = {name: self._with_bos(text) for name, text in templates.items()}
        if templates:
            listed = [{"name": name, "template": text} for name, text in templates.items()]
            config["chat_template"] = templates["default"] if list(templates) == ["default"] else listed
        return config
