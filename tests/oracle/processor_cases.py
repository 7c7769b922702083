"""Processor files with each family's published sizes, beside a small tokenizer. They need no weights."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

GOLDEN = Path(__file__).parent / "goldens" / "processors.json"
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
UNEVEN = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
TEXT = "A\n{0}\nB{0}{0}C"  # Line breaks beside an image make one token with those at its edges.

# Each is a width and a height. The pixels are compared for the first, and the tokens for all.
PICTURED = [(1, 1), (211, 97), (30, 410)]
_EDGES = [(1, 200), (200, 1), (201, 1), (3, 4000), (5000, 2), (48, 48), (80, 112), (512, 512), (513, 511), (2048, 1025)]
_USUAL = [(640, 480), (1920, 1080), (1170, 2532), (4032, 3024), (6000, 4000), (1280, 20000), (20000, 101)]
_RANDOM = np.exp(np.random.RandomState(0).uniform(0, 8.3, (60, 2))).astype(int).tolist()
SIZES = [*PICTURED, *_EDGES, *_USUAL, *map(tuple, _RANDOM)]


class Case(NamedTuple):
    model_type: str
    processor: dict  # processor_config.json
    image_processor: dict
    tokens: list  # The first is the placeholder.
    named_tokens: dict
    options: dict  # mm_processor_kwargs
    is_nested: bool = False  # The image processor is inside processor_config.json, as in newer checkpoints.


_SMOLVLM = Case(
    "idefics3",
    {"processor_class": "Idefics3Processor", "image_seq_len": 64},
    HALVES
    | {"image_processor_type": "Idefics3ImageProcessor", "resample": 1}
    | {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<row_1_col_1>", "<row_2_col_1>"],
    {},
    {},
)
_QWEN = Case(
    "qwen3_5",
    {"processor_class": "Qwen3VLProcessor"},
    HALVES
    | {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 16, "merge_size": 2}
    | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    {},
    {},
)
_GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA4_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_GEMMA4 = Case(
    "gemma4",
    {"processor_class": "Gemma4Processor"},
    {"image_processor_type": "Gemma4ImageProcessor"},
    [*_GEMMA4_TOKENS.values(), "<|video|>"],
    _GEMMA4_TOKENS,
    {},
    is_nested=True,
)
CASES = {
    "smolvlm": _SMOLVLM,
    "smolvlm_whole": _SMOLVLM._replace(model_type="smolvlm", options={"do_image_splitting": False}),
    "smolvlm_smaller": _SMOLVLM._replace(options={"size": {"longest_edge": 701}}, is_nested=True),
    "idefics3_defaults": _SMOLVLM._replace(
        processor={"processor_class": "Idefics3Processor"},
        image_processor={"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 4500}},
    ),
    "qwen3_5": _QWEN,
    "qwen3_5_budget": _QWEN._replace(model_type="qwen3_5_moe", options={"min_pixels": 4096, "max_pixels": 100_000}),
    "qwen3_5_older": _QWEN._replace(
        image_processor={"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 50_000, "max_pixels": 51_000}
    ),
    "gemma3": Case(
        "gemma3",
        {"processor_class": "Gemma3Processor", "image_seq_length": 256},
        UNEVEN
        | {"image_processor_type": "Gemma3ImageProcessor", "do_pan_and_scan": None, "resample": 2}
        | {"size": {"height": 896, "width": 896}},
        list(_GEMMA3_TOKENS.values()),
        _GEMMA3_TOKENS,
        {},
    ),
    "gemma4": _GEMMA4,
    "gemma4_smaller": _GEMMA4._replace(options={"max_soft_tokens": 70}),
}


def write(folder, name, template=None):
    case = CASES[name]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    breaks = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("ĊĊ", "ĊĊ")]
    vocabulary = {piece: id for id, piece in enumerate([*alphabet, *map("".join, breaks)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, breaks))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *case.tokens])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = case.named_tokens | {"extra_special_tokens": case.named_tokens, "bos_token": "<s>", "eos_token": "</s>"}
    files = {
        "config.json": {"model_type": case.model_type},
        "tokenizer_config.json": named | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template},
        "processor_config.json": case.processor | ({"image_processor": case.image_processor} if case.is_nested else {}),
    }
    if not case.is_nested:
        files["preprocessor_config.json"] = case.image_processor
    for file, values in files.items():
        (folder / file).write_text(json.dumps(values))
    return folder


def picture(width, height):
    return np.random.RandomState(width * 1000 + height).randint(0, 256, (height, width, 3), np.uint8)


def digest(array, dtype):
    return hashlib.sha256(np.ascontiguousarray(array, dtype)).hexdigest()[:10]


def summary(ids):
    return [len(ids), digest(ids, "<i8")]
