"""Tiny models that take images, with transformers' results for them. tests/oracle/write_vision.py writes those.

`write_model(folder, name)` writes a whole checkpoint. For each key of `PROMPTS`, `golden(name)["prompts"][key]` has the
`tokens` of `chat(key)`, the greedy `answer` of `NEW_TOKENS` tokens, and that answer's `logprobs` in float32.
"""

import json
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from tests import tiny
from tests.oracle import cases
from tests.oracle.configs import DIVISIBLE_SIZES, wrapped
from tests.oracle.families import gemma, qwen3_5

IMAGE_TOKEN = tiny.TOKENS  # the id of each case's first added token
NEW_TOKENS = 6
KEPT_FEATURES = 6
MEAN, STD = (0.4, 0.5, 0.6), (0.3, 0.25, 0.2)
# A number pair is the height and the width of an image.
PROMPTS = {
    "one": [(37, 53), "What is this?"],
    "two": ["Compare ", (64, 21), " with ", (18, 18), ", and say which is the larger."],
    "adjacent": [(30, 45), (45, 30)],
}

REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REAL_REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
REAL_PROMPTS = {"tiles": [(150, 600), "What colours are in this picture?"]}
REAL_NEW_TOKENS = 24


class Case(NamedTuple):
    config: dict
    image_processor: dict  # preprocessor_config.json
    processor: dict  # processor_config.json
    added_tokens: list  # The first is the image token.
    named_tokens: dict  # in tokenizer_config.json
    placeholder: str  # what the chat template writes for an image
    grids: list  # the rows and columns of tokens in the crops whose features are in the golden file
    token_pixels: int  # the side of the square that a token stands for
    most_tokens: int


_SCALING = {"image_mean": MEAN, "image_std": STD, "do_normalize": True, "do_rescale": True, "rescale_factor": 1 / 255}
_SIGLIP = {"hidden_size": 42, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 3}


def _idefics3(model_type, class_stem):
    vision = _SIGLIP | {"patch_size": 2, "image_size": 12}
    settings = {"vision_config": vision, "scale_factor": 2, "image_token_id": IMAGE_TOKEN}
    text = tiny.LLAMA | DIVISIBLE_SIZES | {"pad_token_id": 0}
    processor = {"processor_class": f"{class_stem}Processor"}
    sizes = {"size": {"longest_edge": 36}, "max_image_size": {"longest_edge": 12}, "resample": 1}
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    return Case(
        wrapped(model_type, f"{class_stem}ForConditionalGeneration", text, **settings),
        _SCALING | sizes | processor | {"image_processor_type": f"{class_stem}ImageProcessor"},
        processor | {"image_seq_len": 9},
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles],
        {},
        "<image>",
        grids=[(3, 3)],
        token_pixels=4,
        most_tokens=9,
    )


def _qwen3_5(model_type, class_name, text):
    vision = {"depth": 2, "hidden_size": 40, "intermediate_size": 50, "num_heads": 2, "out_hidden_size": 72}
    vision |= {"patch_size": 2, "num_position_embeddings": 25}
    names = ("image", "video", "vision_start", "vision_end")
    ids = {f"{name}_token_id": IMAGE_TOKEN + index for index, name in enumerate(names)}
    rope = qwen3_5.ROPE | {"rope_theta": 100.0, "mrope_section": [4, 3, 1], "partial_rotary_factor": 1.0}
    text = text | {"rope_parameters": rope, "partial_rotary_factor": 1.0}
    processor = {"processor_class": "Qwen3VLProcessor"}
    sizes = {"size": {"shortest_edge": 64, "longest_edge": 640}, "patch_size": 2, "merge_size": 2}
    return Case(
        wrapped(model_type, class_name, text, vision_config=vision, **ids),
        _SCALING | sizes | processor | {"image_processor_type": "Qwen2VLImageProcessorFast", "temporal_patch_size": 2},
        processor,
        ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        {},
        "<|vision_start|><|image_pad|><|vision_end|>",
        grids=[(1, 1), (5, 8), (13, 1), (2, 3)],
        token_pixels=4,
        most_tokens=40,
    )


def _gemma3(window):
    vision = _SIGLIP | {"patch_size": 2, "image_size": 16, "vision_use_head": False}
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    ids = {f"{name}_index": IMAGE_TOKEN + index for index, name in enumerate(named)}
    text = gemma.GEMMA3 | {"sliding_window": window}
    processor = {"processor_class": "Gemma3Processor"}
    sizes = {"size": {"height": 16, "width": 16}, "resample": 2, "image_seq_length": 16}
    return Case(
        wrapped("gemma3", "Gemma3ForConditionalGeneration", text, vision_config=vision, mm_tokens_per_image=16, **ids),
        _SCALING | sizes | processor | {"image_processor_type": "Gemma3ImageProcessor"},
        processor | {"image_seq_length": 16},
        list(named.values()),
        named,
        "<start_of_image>",
        grids=[(4, 4)],
        token_pixels=4,
        most_tokens=16,
    )


def _gemma4(text, **options):
    vision = _SIGLIP | {"num_key_value_heads": 3, "head_dim": 12, "patch_size": 2, "position_embedding_size": 210}
    text = text | {"tie_word_embeddings": True}
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    ids = {f"{name}_id": IMAGE_TOKEN + index for index, name in enumerate(named)}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    processor = {"processor_class": "Gemma4Processor"}
    sizes = {"patch_size": 2, "pooling_kernel_size": 3, "max_soft_tokens": 70, "resample": 3, "do_normalize": False}
    return Case(
        wrapped("gemma4", "Gemma4ForConditionalGeneration", text, vision_config=vision | options, **ids),
        _SCALING | sizes | processor | {"image_processor_type": "Gemma4ImageProcessor"},
        processor | {"image_seq_length": 70},
        [*named.values(), "<|video|>"],
        named,
        "<|image|>",
        grids=[(1, 1), (7, 10), (11, 2)],
        token_pixels=6,
        most_tokens=70,
    )


def _gemma4_unified():
    case = _gemma4(gemma.TINY["gemma4_unified"]["text_config"] | {"sliding_window": 96})
    vision = {"patch_size": 2, "mm_embed_dim": 42, "mm_posemb_size": 70, "output_proj_dims": 42}
    names = {"model_type": "gemma4_unified", "architectures": ["Gemma4UnifiedForConditionalGeneration"]}
    processor = {"processor_class": "Gemma4UnifiedProcessor"}
    return case._replace(
        config=case.config | names | {"vision_config": vision},
        image_processor=case.image_processor | processor | {"image_processor_type": "Gemma4UnifiedImageProcessor"},
        processor=case.processor | processor,
    )


CASES = {
    "idefics3": _idefics3("idefics3", "Idefics3"),
    "smolvlm": _idefics3("smolvlm", "SmolVLM"),
    "qwen3_5": _qwen3_5("qwen3_5", "Qwen3_5ForConditionalGeneration", qwen3_5.DENSE),
    "qwen3_5_moe": _qwen3_5("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", qwen3_5.MIXTURE),
    "gemma3": _gemma3(window=24),
    "gemma3_short_window": _gemma3(window=7),
    "gemma4": _gemma4(gemma.EVERY_OPTION | {"sliding_window": 96, "pad_token_id": 5}, standardize=True),
    "gemma4_short_window": _gemma4(gemma.GEMMA4 | {"use_bidirectional_attention": "vision"}),
    "gemma4_causal": _gemma4(gemma.GEMMA4, use_clipped_linears=True),
    "gemma4_unified": _gemma4_unified(),
}


def picture(height, width, noise=60):
    """Bytes of [height, width, 3]: gradients and a disc, under some noise."""
    rows, columns = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    disc = (rows - 0.4) ** 2 + (columns - 0.6) ** 2 < 0.08
    values = np.stack([rows, columns, disc], axis=-1) * (255 - noise)
    return (values + np.random.RandomState(height * 1000 + width).randint(0, noise + 1, values.shape)).astype(np.uint8)


def images(key, prompts=PROMPTS):
    return [picture(*part) for part in prompts[key] if not isinstance(part, str)]


def chat(key, image_part=lambda pixels: {"type": "image"}, prompts=PROMPTS):
    """The prompt's messages. `image_part` makes the content part that holds an image."""
    parts = prompts[key]
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else image_part(picture(*part)) for part in parts
    ]
    return [{"role": "user", "content": content}]


def golden_file(name):
    return cases.FOLDER / "vision" / f"{name.replace('/', '--')}.json"


def golden(name):
    return json.loads(golden_file(name).read_text())


def random_tensors(shapes):
    """A bound on a clipped matrix lies where it changes some values, but not most."""

    def tensor(name, shape):
        if name.endswith(("_min", "_max")):
            return np.array((1.5 + abs(tiny.random_tensor(name, (1,))[0])) * (1 if name.endswith("_max") else -1), "f")
        if len(shape) > 3:  # a convolution
            return tiny.random_tensor(name, (shape[0], np.prod(shape[1:]))).reshape(shape)
        return cases.random_tensors({name: shape})[name]

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def tensors(name):
    return random_tensors(golden(name)["shapes"])


def template(placeholder):
    return (
        "{{ bos_token }}{% for m in messages %}<|user|>{{ m.role }}: "
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + placeholder + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<|user|>assistant: {% endif %}"
    )


def write_model(folder, name, weights=None):
    case = CASES[name]
    tiny.write_model(folder, case.config, tensors(name) if weights is None else weights)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(case.added_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template(case.placeholder)}
    settings |= case.named_tokens | {"extra_special_tokens": case.named_tokens}
    files = {
        "tokenizer_config.json": settings | {"tokenizer_class": "PreTrainedTokenizerFast"},
        "preprocessor_config.json": case.image_processor,
        "processor_config.json": case.processor,
    }
    for file, values in files.items():
        (folder / file).write_text(json.dumps(values))
    return folder
