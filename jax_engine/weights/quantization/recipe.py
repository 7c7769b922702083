"""Decides how many bits each module takes when a model is quantised as it loads.

An int4 model is about as large as llama.cpp's Q4_K_M would be, and spends its spare bits where they matter most.
The rule depends only on the architecture, so a model's shapes are known before any weight is read.
"""

import re
from typing import NamedTuple

import jax

from jax_engine.kernels.quantized import GROUP_MULTIPLE
from jax_engine.model.architecture import Architecture
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.modules import modules_of

BITS = {"int8": 8, "int4": 4}  # the quantisations that the engine can make
_MOST_BITS_IN_INT4 = 6


class Recipe(NamedTuple):
    """How to quantise one module."""

    bits: int
    norm: str | None  # the path of the norm whose gains tell which inputs are large, with no calibration text
    ordered: bool = False  # whether the gains put the columns in order. Otherwise they weigh each column's error.


def _encoder_norm_before(path: str) -> str | None:
    if not (found := re.fullmatch(r"layers\.(\d+)\.(mlp\.up|attention\.query_key_value)", path)):
        return None
    layer = int(found[1])
    if found[2] == "mlp.up":
        return f"layers.{layer}.attention_norm"
    return f"layers.{layer - 1}.mlp_norm" if layer else "embedding_norm"


def _norm_before(path: str, architecture: Architecture) -> str | None:
    """The path of the norm whose output this module multiplies, if there is one."""
    if architecture.is_bidirectional:
        return _encoder_norm_before(path)
    if path == ("embedding" if architecture.tied_head else "head") and not architecture.pools:
        return "final_norm"
    found = re.fullmatch(r"(layers\.\d+)\.(\w+)\.(?:\w+\.)?(?:query_key_value|input|up)", path)
    return found and f"{found[1]}.{'mlp' if found[2] == 'mlp' else 'attention'}_norm"


def _int4_layer_bits(path: str, architecture: Architecture) -> int:
    _, number, block, *_, matrix = path.split(".")
    layers = len(architecture.layers)
    if block == "mlp" and int(number) == layers - 1:  # The last MLP's errors go straight to the logits.
        return _MOST_BITS_IN_INT4
    # Small models lose the most, and Q4_K_M too gives five bits to those whose width is no multiple of 256.
    bits = 5 if architecture.width < 2048 and architecture.width % 256 else 4
    # An early down projection makes the few huge activations that the later layers rely on.
    is_early_down = matrix == "down" and int(number) < layers // 4
    # Every token uses a mixture's attention, which is a small part of its weights.
    is_mixtures_attention = block.endswith("attention") and architecture.has_experts
    return bits + 1 if matrix == "query_key_value" or is_early_down or is_mixtures_attention else bits


def recipe_for(path: str, module: Linear | Parameters, bits: int, architecture: Architecture) -> Recipe | None:
    """How this module is quantised in a model of these many bits, or None if it stays as it is."""
    if isinstance(module, Parameters) or module.split == "none":
        return None
    is_vocabulary = module.split == "vocabulary"
    norm = None if module.experts else _norm_before(path, architecture)
    if bits == 4:
        return Recipe(_MOST_BITS_IN_INT4 if is_vocabulary else _int4_layer_bits(path, architecture), norm)
    # At 8 bits, grouping like inputs together lowers the head's error, but raises a layer's.
    return Recipe(8, norm, ordered=True) if is_vocabulary and norm else Recipe(8, None)


def quantized_bytes(model: Decoder, bits: int) -> int:
    """The size that an unfilled decoder's weights will have, less any padding."""
    total = 0.0
    for path, module in modules_of(model).items():
        recipe = recipe_for(path, module, bits, model.architecture)
        for leaf in jax.tree.leaves(module):
            total += leaf.size * (recipe.bits / 8 + 2 / GROUP_MULTIPLE if recipe else leaf.dtype.itemsize)
    return int(total)
