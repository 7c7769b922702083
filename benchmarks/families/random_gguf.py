"""Writes a GGUF file of random weights for a Qwen3.5 or a dense Gemma 4.

In int4 the matrices are Q4_0, and the embeddings Q6_K, as `llama-quantize` makes them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Encoding

from benchmarks.families.models import Config

Shapes = dict[str, tuple[int, ...]]  # by the tensor's name; a matrix is (outputs, inputs)
_DRAWN_ROWS = 257  # A matrix repeats these, which is much quicker than drawing it all and no quicker to multiply.


def _layer(index: int, shapes: Shapes) -> Shapes:
    return {f"blk.{index}.{name}": shape for name, shape in shapes.items()}


def _mlp(width: int, inner: int) -> Shapes:
    return {"ffn_gate.weight": (inner, width), "ffn_up.weight": (inner, width), "ffn_down.weight": (width, inner)}


def _attention(config: Config, head_size: int, has_gate: bool = False) -> Shapes:
    width = config["hidden_size"]
    queries = config["num_attention_heads"] * head_size
    keys = config["num_key_value_heads"] * head_size
    return {
        "attn_q.weight": (2 * queries if has_gate else queries, width),
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        "attn_output.weight": (width, queries),
        "attn_q_norm.weight": (head_size,),
        "attn_k_norm.weight": (head_size,),
    }


def _describe_qwen3_5(writer: gguf.GGUFWriter, config: Config) -> Shapes:
    width = config["hidden_size"]
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_inner_size(values)
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_full_attention_interval(4)
    delta_net = {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (values, width),
        "ssm_conv1d.weight": (channels, config["linear_conv_kernel_dim"]),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta.weight": (heads, width),
        "ssm_alpha.weight": (heads, width),
        "ssm_norm.weight": (config["linear_value_head_dim"],),
        "ssm_out.weight": (width, values),
    }
    norms = {"attn_norm.weight": (width,), "post_attention_norm.weight": (width,)}
    shapes = {}
    for index in range(config["num_hidden_layers"]):
        mixer = delta_net if (index + 1) % 4 else _attention(config, config["head_dim"], has_gate=True)
        shapes |= _layer(index, norms | mixer | _mlp(width, config["intermediate_size"]))
    return shapes


def _describe_gemma4(writer: gguf.GGUFWriter, config: Config) -> Shapes:
    width = config["hidden_size"]
    count = config["num_hidden_layers"]
    input_width = config["hidden_size_per_layer_input"]
    first_shared = count - config["num_kv_shared_layers"]
    has_window = [kind == "sliding_attention" for kind in config["layer_types"]]
    doubled = [config["use_double_wide_mlp"] and index >= first_shared for index in range(count)]
    mlp_widths = [config["intermediate_size"] * (2 if is_doubled else 1) for is_doubled in doubled]
    writer.add_feed_forward_length(mlp_widths)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config["global_head_dim"])
    for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        add(config["head_dim"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern(has_window)
    writer.add_shared_kv_layers(config["num_kv_shared_layers"])
    writer.add_embedding_length_per_layer_input(input_width)
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
    in_every_layer = {f"{name}.weight": (width,) for name in norms} | {
        "inp_gate.weight": (input_width, width),
        "proj.weight": (width, input_width),
        "layer_output_scale.weight": (1,),
    }
    shapes = {
        "rope_freqs.weight": (config["global_head_dim"] // 2,),
        "per_layer_token_embd.weight": (config["vocab_size"], count * input_width),
        "per_layer_model_proj.weight": (count * input_width, width),
        "per_layer_proj_norm.weight": (input_width,),
    }
    for index in range(count):
        attention = _attention(config, config["head_dim" if has_window[index] else "global_head_dim"])
        shapes |= _layer(index, in_every_layer | attention | _mlp(width, mlp_widths[index]))
    return shapes


_FAMILIES = {"qwen3_5_text": ("qwen35", _describe_qwen3_5), "gemma4_text": ("gemma4", _describe_gemma4)}


def _encoding(name: str, shape: tuple[int, ...], weights: str) -> Encoding:
    if len(shape) == 1 or "conv1d" in name:
        return Encoding.F32
    if weights == "bfloat16" or name == "per_layer_model_proj.weight":
        return Encoding.BF16
    return Encoding.Q6_K if "token_embd" in name else Encoding.Q4_0


def _random_bytes(name: str, shape: tuple[int, ...], encoding: Encoding) -> np.ndarray:
    """The values keep activations near unit size, since subnormal numbers would slow the arithmetic."""
    if len(shape) == 1:
        return np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32).view(np.uint8)
    outputs, inputs = shape
    random = np.random.default_rng(0)
    if encoding == Encoding.Q6_K:  # `gguf` cannot quantise to it. A block is codes and scales, and then one float16.
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[encoding]
        rows = random.integers(256, size=(_DRAWN_ROWS, inputs // block_values, block_bytes), dtype=np.uint8)
        rows[..., -2:] = np.array([1e-4], np.float16).view(np.uint8)
    else:
        rows = gguf.quantize(random.standard_normal((_DRAWN_ROWS, inputs), np.float32) * inputs**-0.5, encoding)
    return rows.view(np.uint8).reshape(_DRAWN_ROWS, -1)[np.arange(outputs) % _DRAWN_ROWS]


@contextmanager
def random_file(config: Config, weights: str) -> Iterator[Path]:
    """A temporary GGUF file. It has no tokenizer."""
    architecture, describe = _FAMILIES[config["model_type"]]
    width = config["hidden_size"]
    with TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        writer = gguf.GGUFWriter(file, architecture)
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(32768)
        writer.add_embedding_length(width)
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(1e-6)
        shapes = {"token_embd.weight": (config["vocab_size"], width), "output_norm.weight": (width,)}
        shapes |= describe(writer, config)
        for name, shape in shapes.items():
            encoding = _encoding(name, shape, weights)
            byte_shape = gguf.quant_shape_to_byte_shape(shape, encoding)
            writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), encoding)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, shape in shapes.items():
            writer.write_tensor_data(_random_bytes(name, shape, _encoding(name, shape, weights)))
        writer.close()
        yield file
