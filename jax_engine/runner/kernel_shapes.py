"""What the kernels of a placed model's first device will be called with, for the self-check."""

from collections.abc import Iterable

import jax
from jax.typing import DTypeLike

from jax_engine.core.config import Limits
from jax_engine.kernels.check.self_check import AttentionShape, RouterShape, Shapes
from jax_engine.kernels.interface import Packed
from jax_engine.model.decoder import Decoder
from jax_engine.weights.placement.mesh import PlacedLinear, kv_heads_per_device


def _distinct(modules: Iterable[PlacedLinear]) -> tuple[Packed, ...]:
    packs = [packed for module in modules for packed in module.packs]
    forms = {(jax.tree.structure(packed), *map(jax.typeof, jax.tree.leaves(packed))): packed for packed in packs}
    return jax.tree.map(lambda array: array.addressable_data(0), tuple(forms.values()))


def kernel_shapes(model: Decoder, dtype: DTypeLike, devices: int, limits: Limits, processed_logprobs: bool) -> Shapes:
    spec, nodes = model.architecture, jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, PlacedLinear))
    modules = [node for node in nodes if isinstance(node, PlacedLinear)]
    heads = spec.heads // devices, kv_heads_per_device(spec, devices), spec.head_size
    windows = sorted(set(map(spec.window, range(len(spec.layers)))))
    mixtures = dict.fromkeys(layer.experts for layer in spec.layers if layer.experts)
    sharers = devices if any(module.split == "experts" for module in modules) else 1
    return Shapes(
        dense=_distinct(module for module in modules if not module.experts),
        experts=_distinct(module for module in modules if module.experts),
        routers=tuple(
            RouterShape(kind.count, kind.count // sharers, kind.per_token, kind.renormalized) for kind in mixtures
        ),
        attention=tuple(AttentionShape(*heads, window, spec.attention_scale, spec.qk_norm) for window in windows),
        width=spec.width,
        norm=spec.norm,
        page_size=limits.block_size,
        dtype=dtype,
        vocabulary=spec.vocabulary,
        top_count=limits.top_count,
        processed_logprobs=processed_logprobs,
        step_tokens=limits.max_num_batched_tokens,
    )
