"""The shapes that a placed model's kernels will be called with on its first device, for the self-check."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import jax
from jax.typing import DTypeLike

from jax_engine.core.limits import Limits
from jax_engine.kernels.check.shapes import (
    AttentionShape,
    ConvolutionShape,
    GatedNormShape,
    KernelShapes,
    LatentAttentionShape,
    RecurrenceShape,
    RouterShape,
)
from jax_engine.kernels.interface import Packed
from jax_engine.model.decoder import Decoder
from jax_engine.weights.placement.mesh import PlacedLinear

T = TypeVar("T")


def _distinct(modules: Iterable[PlacedLinear]) -> tuple[Packed, ...]:
    """The first device's shard of one packed matrix of each distinct structure, shape and dtype."""
    packs = [packed for module in modules for packed in module.packs]
    by_type = {(jax.tree.structure(packed), *map(jax.typeof, jax.tree.leaves(packed))): packed for packed in packs}
    return jax.tree.map(lambda array: array.addressable_data(0), tuple(by_type.values()))


def kernel_shapes(
    model: Decoder,
    dtype: DTypeLike,
    cache_dtype: DTypeLike,
    devices: int,
    expert_parallel: bool,
    limits: Limits,
    processed_logprobs: bool,
) -> KernelShapes:
    architecture = model.architecture
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, PlacedLinear))
    modules = [node for node in nodes if isinstance(node, PlacedLinear)]
    head: object = model.unembedding
    # A table that is only looked up is never multiplied, and may be the model's largest matrix.
    modules = [module for module in modules if module.split != "vocabulary" or module is head]
    calls = [shape for mixer in architecture.mixers for shape in mixer.kernel_shapes(devices, architecture.max_length)]
    mixtures = dict.fromkeys(layer.experts for layer in architecture.layers if layer.experts)
    expert_shards = devices if expert_parallel else 1

    def distinct_calls(kernel: type[T]) -> tuple[T, ...]:
        return tuple(dict.fromkeys(shape for shape in calls if isinstance(shape, kernel)))

    attention = distinct_calls(AttentionShape)
    if limits.images is not None and limits.images.is_bidirectional:
        # Horizons make another kernel, and a model may keep some of its layers causal.
        attention += tuple(replace(shape, has_horizons=True) for shape in attention)

    return KernelShapes(
        dense=_distinct(module for module in modules if not module.experts),
        experts=_distinct(module for module in modules if module.experts),
        routers=tuple(
            RouterShape(kind.count, kind.count // expert_shards, kind.per_token, kind.renormalized, kind.sigmoid_groups)
            for kind in mixtures
        ),
        attention=attention,
        latent_attention=distinct_calls(LatentAttentionShape),
        convolutions=distinct_calls(ConvolutionShape),
        recurrences=distinct_calls(RecurrenceShape),
        gated_norms=distinct_calls(GatedNormShape),
        width=architecture.width,
        norm=architecture.norm,
        page_size=limits.block_size,
        dtype=dtype,
        cache_dtype=cache_dtype,
        vocabulary=architecture.vocabulary,
        top_count=limits.top_count,
        processed_logprobs=processed_logprobs,
        step_tokens=limits.max_num_batched_tokens,
    )
