"""Prints the most tokens a second that this machine allows a model, in the columns of `jax-engine bench`.

A step takes at least the longer of its weights' bytes at the read rate and its operations at the multiply-add rate.
Attention is left out, unless --depth gives a context. Tokens are assumed to choose their experts evenly.
"""

import argparse
from statistics import median

import jax
import jax.numpy as jnp

from benchmarks.cpu.ceilings import Ceilings
from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.modules import modules_of
from jax_engine.weights.quantization.quantize import BITS, recipe_for


def cost(model: Decoder, weights: str, tokens: int, with_head: bool) -> tuple[float, float]:
    """The bytes and the operations of one step."""
    architecture = model.architecture
    size = 0.0
    operations = 0.0
    for path, module in modules_of(model).items():
        is_lookup_only = model.head is not None and module is model.embedding
        if is_lookup_only or (module is model.unembedding and not with_head):
            continue
        count = sum(leaf.size for leaf in jax.tree.leaves(module))
        recipe = weights in BITS and recipe_for(path, module, BITS[weights], architecture.tied_head)
        # The fraction of the module's weights that one token uses.
        used = architecture.layers[-1].experts.per_token / module.experts if getattr(module, "experts", 0) else 1
        bytes_per_weight = (recipe.bits + 0.5) / 8 if recipe else 2  # Scales add half a bit to each weight.
        size += count * bytes_per_weight * (1 - (1 - used) ** tokens)
        operations += 2 * count * used * tokens
    return size, operations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights", choices=["bfloat16", *BITS], default="bfloat16")
    parser.add_argument("--depth", type=int, default=0)
    arguments = parser.parse_args()
    architecture = read_architecture(ModelFolder.open(arguments.model).config)
    model = Decoder(architecture, jnp.bfloat16)
    ceilings = Ceilings(CpuBackend.from_environment())
    rate = ceilings.operations_per_second
    samples = [(ceilings.bytes_per_second(), rate(arguments.weights), rate("bfloat16")) for _ in range(21)]
    read, multiply, attend = map(median, zip(*samples, strict=True))
    print(f"read {read / 1e9:.1f} GB/s, multiply-add {multiply / 1e9:.0f} GOP/s")
    attention = [mixer for mixer in architecture.mixers if isinstance(mixer, AttentionKind)]
    kv_features = arguments.depth * sum(layer.kv_heads * layer.head_size for layer in attention)
    query_features = arguments.depth * sum(layer.heads * layer.head_size for layer in attention)
    for name, tokens in {"prefill": 512, "decode x1": 1, "decode x8": 8, "decode x32": 32}.items():
        decodes = name != "prefill"
        size, operations = cost(model, arguments.weights, tokens, with_head=decodes)
        size += 4 * kv_features * (tokens if decodes else 0.5)
        seconds = operations / multiply + 4 * query_features * tokens * (1 if decodes else 0.5) / attend
        print(f"{name:10} {tokens / max(size / read, seconds):6.0f} tokens/s")


if __name__ == "__main__":
    main()
