"""A LoRA adapter in PEFT's terms, as it is read, trained and saved."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

MAX_RANK = 4096


class Factors(NamedTuple):
    """The two matrices whose product `b @ a` is added to a weight. For a stack of experts, both are stacks."""

    a: Any  # [experts?, rank, inputs]
    b: Any  # [experts?, outputs, rank]

    @property
    def rank(self) -> int:
        return int(self.a.shape[-2])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    """A pytree whose leaves are A and B of each adapted matrix, so it can be differentiated and optimised.

    `factors` has PEFT's name for each target: a module such as model.layers.0.self_attn.q_proj, or a parameter such as
    model.layers.0.mlp.experts.gate_up_proj. B has the rows of that matrix, and does not include the scale.
    """

    factors: dict[str, Factors]
    scales: tuple[tuple[str, float], ...] = field(metadata={"static": True})  # each target's alpha / rank
    config: str = field(metadata={"static": True})  # the text of adapter_config.json

    def __repr__(self) -> str:
        """Shows no values, since a notebook would print pages of numbers."""
        size = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(self.factors))
        return f"<Adapter of {len(self.factors)} matrices, with {size:,} parameters>"
