"""The shapes that a placed model's kernels will be called with on its first device, for the self-check."""

from collections.abc import Iterable

import jax
from jax.typing import DTypeLike

from jax_engine.core.config import Limits
from jax_engine.kernels.check.self_check import AttentionShape, RouterShape, Shapes
from jax_engine.kernels.interface import Packed
from jax_engine.model.decoder import Decoder
from jax_engine.weights.placement.mesh import PlacedLinear, kv_heads_per_device


def _distinct(modules: Iterable[PlacedLinear]) -> tuple[Packed, ...]:
    """The first device's shard of one packed matrix of each distinct structure, shape and dtype."""
    packs = [packed for module in modules for packed in module.packs]
    by_type = {(jax.tree.structure(packed), *map(jax.typeof, jax.tree.leaves(packed))): packed for packed in packs}
    return jax.tree.map(lambda array: array.addressable_data(0), tuple(by_type.values()))


def kernel_shapes(model: Decoder, dtype: DTypeLike, devices: int, limits: Limits, processed_logprobs: bool) -> Shapes:
    architecture = model.architecture
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, PlacedLinear))
    modules = [node for node in nodes if isinstance(node, PlacedLinear)]
    heads = architecture.heads // devices, kv_heads_per_device(architecture, devices), architecture.head_size
    windows = sorted(set(map(architecture.window, range(len(architecture.layers)))))
    mixtures = dict.fromkeys(layer.experts for layer in architecture.layers if layer.experts)
    expert_shards = devices if any(module.split == "experts" for module in modules) else 1
    return Shapes(
        dense=_distinct(module for module in modules if not module.experts),
        experts=_distinct(module for module in modules if module.experts),
        routers=tuple(
            RouterShape(kind.count, kind.count // expert_shards, kind.per_token, kind.renormalized) for kind in mixtures
        ),
        attention=tuple(
            AttentionShape(*heads, window, architecture.attention_scale, architecture.qk_norm) for window in windows
        ),
        width=architecture.width,
        norm=architecture.norm,
        page_size=limits.block_size,
        dtype=dtype,
        vocabulary=architecture.vocabulary,
        top_count=limits.top_count,
        processed_logprobs=processed_logprobs,
        step_tokens=limits.max_num_batched_tokens,
    )
