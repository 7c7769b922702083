"""Shows a model's weights in a notebook as a few lines, where Flax would print every array."""

import re
from collections import Counter
from functools import partial
from typing import Any

import jax
from flax import nnx

from jax_engine.kernels.quantized import Quantized


def _outline(state: nnx.State[Any, Any]) -> str:
    """A line for each path, type and shape. The layers share their lines."""
    counts: Counter[tuple[str, str]] = Counter()
    for keys, parameter in nnx.to_flat_state(state):
        weight = parameter.get_value()
        path = ".".join(map(str, keys))
        kind = weight.type_name if isinstance(weight, Quantized) else weight.dtype.name
        counts[re.sub(r"\blayers\.\d+", "layers.N", path), f"{kind}{list(weight.shape)}"] += 1
    gigabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e9
    width = max(len(path) for path, _ in counts)
    lines = [f"NNX State of {gigabytes:.2f} GB:"]
    for (path, type_and_shape), layers in counts.items():
        lines.append(f"  {path:{width}}  {type_and_shape}" + (f" in {layers} layers" if layers > 1 else ""))
    return "\n".join(lines)


def outlined(state: nnx.State[Any, Any]) -> nnx.State[Any, Any]:
    """Makes a notebook show this state as its outline.

    It sets an attribute, because a subclass would be a different pytree from the one that `nnx.merge_state` returns.
    """
    vars(state)["_ipython_display_"] = partial(print, _outline(state))
    return state
