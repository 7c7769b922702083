"""Writes tiny GGUF files of a Llama with the `gguf` library, and the folders that hold the same weights."""

import zlib

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from tokenizers import pre_tokenizers

from tests import tiny

CONFIG = tiny.LLAMA | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "head_dim": 64}
CONFIG |= {"num_attention_heads": 4}
METADATA = {
    "llama.block_count": 1,
    "llama.context_length": 1024,
    "llama.embedding_length": 256,
    "llama.feed_forward_length": 512,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}
# It is the tokenizer of `tiny.write_tokenizer`, with one merge since the library writes no empty list.
_TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>", "<|user|>"]
_FILLERS = [f"[PAD{id}]" for id in range(tiny.TOKENS, tiny.VOCAB)]
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*_TOKENS, "~~", *_FILLERS[1:]],
    "tokenizer.ggml.token_type": [1] * 256 + [3] * 3 + [1] + [int(TokenType.UNUSED)] * (len(_FILLERS) - 1),
    "tokenizer.ggml.merges": ["~ ~"],
    "tokenizer.ggml.bos_token_id": tiny.BOS,
    "tokenizer.ggml.eos_token_id": tiny.EOS,
    "tokenizer.chat_template": tiny.TEMPLATE,
}
TOKENIZER_IDS = {token: id for id, token in enumerate(TOKENIZER["tokenizer.ggml.tokens"])}
NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.0.attn_norm": "model.layers.0.input_layernorm",
    "blk.0.ffn_norm": "model.layers.0.post_attention_layernorm",
    "blk.0.attn_output": "model.layers.0.self_attn.o_proj",
    **{f"blk.0.attn_{part}": f"model.layers.0.self_attn.{part}_proj" for part in "qkv"},
    **{f"blk.0.ffn_{part}": f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up", "down")},
}
# As in real files, the matrices of one module may differ.
MIXED = {"token_embd": "Q4_K", "output": "Q6_K", "blk.0.attn_q": "Q4_K", "blk.0.attn_k": "Q4_K"}
MIXED |= {"blk.0.attn_v": "Q6_K", "blk.0.attn_output": "Q5_K", "blk.0.ffn_gate": "Q5_0", "blk.0.ffn_up": "Q8_0"}
MIXED |= {"blk.0.ffn_down": "Q3_K"}

# Where a block has its float16 scales.
_SCALES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
_SCALES |= {"Q6_K": (208,), "MXFP4": ()}


def random_blocks(type_name, shape, seed=0):
    """Random bytes, but for scales that give weights of a usual size."""
    kind = GGMLQuantizationType[type_name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if type_name == "MXFP4":
        blocks[:, 0] = random.integers(118, 124, len(blocks))

    def set_scales(spread):
        for at in _SCALES.get(type_name, (0,)):
            blocks[:, at : at + 2] = random.normal(0, spread, (len(blocks), 1)).astype(np.float16).view(np.uint8)

    set_scales(1)
    set_scales(shape[-1] ** -0.5 / gguf.quants.dequantize(blocks, kind).std())
    return blocks.reshape(*shape[:-1], -1)


def llama_tensors(types=MIXED):
    """Pairs of an array and the name of its type, by GGUF's names."""
    floats = tiny.llama_tensors(CONFIG)
    tensors = {f"{name}.weight": (floats[f"{source}.weight"], "F32") for name, source in NAMES.items()}
    for name, type_name in types.items():
        shape = floats[f"{NAMES[name]}.weight"].shape
        tensors[f"{name}.weight"] = random_blocks(type_name, shape, zlib.crc32(name.encode())), type_name
    return tensors


def write(file, tensors=None, changes=None, architecture="llama", **writer_options):
    """A change of None removes a key."""
    file.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(file, architecture, **writer_options)
    for key, value in (METADATA | TOKENIZER | (changes or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (array, type_name) in (llama_tensors() if tensors is None else tensors).items():
        writer.add_tensor(name, array, raw_dtype=GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def write_dequantized(folder, tensors):
    """The same model as a folder of floats, by the `gguf` library's own dequantisation."""
    floats = {}
    for name, source in NAMES.items():
        array, type_name = tensors[f"{name}.weight"]
        values = gguf.quants.dequantize(array, GGMLQuantizationType[type_name])
        if name.endswith(("attn_q", "attn_k")):
            values = values.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(-1, 256)
        floats[f"{source}.weight"] = values
    return tiny.write_model(folder, CONFIG, floats)
