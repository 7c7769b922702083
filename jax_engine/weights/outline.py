"""A model's weights in a few lines, where Flax would print every array."""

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
        weight, path = parameter.get_value(), ".".join(map(str, keys))
        kind = f"int{weight.bits}" if isinstance(weight, Quantized) else weight.dtype.name
        counts[re.sub(r"^layers\.\d+", "layers.N", path), f"{kind}{list(weight.shape)}"] += 1
    gigabytes, width = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e9, max(len(path) for path, _ in counts)
    lines = (f"  {path:{width}}  {form}" + f" in {n} layers" * (n > 1) for (path, form), n in counts.items())
    return "\n".join([f"NNX State of {gigabytes:.2f} GB:", *lines])


def outlined(state: nnx.State[Any, Any]) -> nnx.State[Any, Any]:
    """Has a notebook show the outline. A subclass would be another pytree than the one that `nnx.merge_state` gives."""
    vars(state)["_ipython_display_"] = partial(print, _outline(state))
    return state
