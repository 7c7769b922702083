"""Which of a decoder's matrices an adapter may change, and what the family's checkpoints call them."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp

from jax_engine.model.architecture import Architecture
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import weight_names
from jax_engine.model.layers import Linear
from jax_engine.weights.modules import in_image_encoder, modules_of
from jax_engine.weights.naming import Destination, expected_weights


def adaptable(unfilled: Decoder) -> dict[str, Linear]:
    """The modules that take an addend, by path. Embeddings, the head, stacks by head and the image encoder do not."""
    return {
        path: module
        for path, module in modules_of(unfilled).items()
        if isinstance(module, Linear)
        and module.split not in ("vocabulary", "experts")
        and not path.endswith("embedding")
        and not in_image_encoder(path)
    }


class Targets(NamedTuple):
    """Every name that the family has for a module or its weight."""

    destinations: Mapping[str, Destination]  # of those that may be adapted
    refused: frozenset[str]  # the others

    def destination(self, name: str) -> Destination:
        if name in self.refused:
            raise ValueError(
                f"adapting {name!r} is not supported: an adapter may change the projections of attention, recurrent "
                "mixers, MLPs and experts, but not embeddings, the head, convolutions, latent attention's kv_b_proj "
                "or the image encoder"
            )
        if name not in self.destinations:
            raise ValueError(f"the model has no module {name[:200]!r}, so the adapter is for another model")
        return self.destinations[name]


@lru_cache(maxsize=4)
def targets_of(architecture: Architecture) -> Targets:
    unfilled = Decoder(architecture, jnp.float32)
    names = weight_names(architecture)
    paths = adaptable(unfilled)
    destinations: dict[str, Destination] = {}
    refused: set[str] = set()
    for path, module in modules_of(unfilled).items():
        for spelling in names.spellings(path):
            for tensor in expected_weights(path, module, spelling):
                if path in paths:
                    destinations |= dict.fromkeys((tensor.module, *tensor.names), tensor.destination)
                else:
                    refused.update((tensor.module, *tensor.names))
    return Targets(destinations, frozenset(refused))
