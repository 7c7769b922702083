"""What the largest step takes on each device, beside the weights and the pools."""

from typing import Any

from jax_engine.model.architecture import Architecture, LayerKind
from jax_engine.runner.programs import Programs

_WORD = 4  # bytes, of a float32 or an int32
_HIDDEN_COPIES = 4
_LOGIT_COPIES = 4


def _resident_bytes(programs: Programs) -> int:
    """The RoPE tables, the zeros that stand in for uploads, and the uploads of two steps on their way."""
    tables = sum(rope.table(1).nbytes * programs.limits.max_model_len for rope in programs.architecture.ropes)
    lengths = {length for layout in programs.layouts.values() for length in layout.lengths}
    return tables + _WORD * (sum(lengths) + 2 * max(lengths))


def _widest_product(spec: Architecture, layer: LayerKind) -> int:
    """The most values that one of the layer's products gives for a token."""
    attention = (spec.heads + 2 * spec.kv_heads) * spec.head_size
    if (experts := layer.experts) is None:
        return max(attention, 2 * spec.mlp_width)
    return max(attention, experts.per_token * max(2 * experts.width, spec.width), 2 * experts.shared_width)


def estimated_step_bytes(programs: Programs) -> int:
    """A generous figure that needs no compilation: the widest product and what is made of it, and the logits."""
    spec = programs.architecture
    layout = programs.layouts[programs.buckets.sizes[-1]]
    rows = programs.buckets.tile(layout.tokens)
    widest = max(_widest_product(spec, layer) for layer in spec.layers)
    forward = layout.tokens * (3 * widest // 2 + _HIDDEN_COPIES * spec.width)
    head = rows * _LOGIT_COPIES * spec.vocabulary
    page_tables = (layout.sequences + rows) * layout.table_width
    return _WORD * (forward + head + page_tables) + _resident_bytes(programs)


def compiled_step_bytes(programs: Programs) -> int:
    needs: list[Any] = [program.memory_analysis() for program in programs.step(programs.buckets.sizes[-1])]
    own: int = sum(need.temp_size_in_bytes + need.output_size_in_bytes - need.alias_size_in_bytes for need in needs)
    return own + _resident_bytes(programs)
