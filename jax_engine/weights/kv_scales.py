"""The scales that a checkpoint gives for an FP8 KV cache, which holds K / k_scale and V / v_scale.

They are calibration and not weights, so they are kept as plain numbers, by the names of their tensors. A saved
checkpoint has them in its config.json.
"""

import re
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import weight_names
from jax_engine.weights.sources.safetensors import Tensors

CONFIG_KEY = "kv_cache_scales"

# A tensor is under the layer's attention, or one module further down. kv_scale is for both keys and values.
_NAME = re.compile(
    r"(?P<prefix>.+)\.(?P<layer>\d{1,9})\.(?:self_attn|attn|mixer)\."
    r"(?:(?:\w+\.)?(?P<part>kv|k|v|q|prob)_(?P<kind>scale|zero_point)|(?P<projection>[kv])_proj\.output_scale)"
)
_MOST_HEADS = 2**16


class KvScales(NamedTuple):
    """What one layer's keys and values are divided by."""

    keys: float = 1
    values: float = 1


def is_calibration(name: str) -> bool:
    """Whether a tensor serves only an 8-bit cache or 8-bit attention, so that the model is complete without it."""
    return bool(_NAME.fullmatch(name))


def _scaled_parts(name: str) -> str:
    """It is "k", "v" or "kv" for a scale of the cache, and otherwise empty."""
    match = _NAME.fullmatch(name)
    part = (match["part"] or match["projection"]) if match and match["kind"] != "zero_point" else ""
    return part if part in ("k", "v", "kv") else ""


def read_kv_scales(tensors: Tensors) -> dict[str, float]:
    """Of a scale for each head, it keeps the largest, which clamps no more than that head's own.

    A scale that is not finite becomes 0. That is an error only for `by_layer`, since most caches never use it.
    """
    scales = {}
    for name in sorted(filter(_scaled_parts, tensors.unclaimed)):
        shape = tensors.shape(name)
        values = tensors.claim(name, shape)() if 0 < prod(shape) <= _MOST_HEADS else 0
        scales[name] = float(np.nan_to_num(np.asarray(values, np.float64).max(), posinf=0, neginf=0))
    return scales


def by_layer(scales: Mapping[str, object], architecture: Architecture) -> dict[int, KvScales]:
    """Checks the scales, and gives those of each layer that has any."""
    fields = ConfigFields(scales, "the checkpoint's scales for an FP8 cache")
    prefixes = weight_names(architecture).layer_prefixes
    layers: dict[int, KvScales] = {}
    for name in scales:
        match = _NAME.fullmatch(name)
        if not match or match["prefix"] not in prefixes or int(match["layer"]) >= len(architecture.layers):
            continue  # It belongs to a part that we do not run, such as a vision tower.
        layer = int(match["layer"])
        for part in _scaled_parts(name):
            change = {"keys" if part == "k" else "values": fields.number(name)}
            layers[layer] = layers.get(layer, KvScales())._replace(**change)
    return layers
