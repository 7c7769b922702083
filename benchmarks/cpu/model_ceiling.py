"""Prints the most tokens a second that this machine allows a model, in the columns of `jax-engine bench`.

A step takes at least the longer of its bytes at the read rate and its operations at the multiply-add rate. The bytes
are those of the weights that it multiplies, of the cache that attention reads, and of each sequence's recurrent state,
which it reads and writes. A mixture of experts is first run on such steps, to count the experts that they choose.
"""

import argparse
import random
from collections import Counter
from collections.abc import Callable, Iterable
from statistics import mean, median
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.cpu.ceilings import Ceilings
from benchmarks.families.models import generate
from benchmarks.peers.worker import NEW_TOKENS
from jax_engine import LLM
from jax_engine.kernels.check.shapes import RecurrenceShape
from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.model.mixers.interface import MixerKind, PoolLayout
from jax_engine.model.mixers.latent_attention import LatentAttentionKind
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import weight_bytes
from jax_engine.weights.modules import modules_of
from jax_engine.weights.quantization.recipe import BITS, recipe_for

PROMPT = 128
WEIGHTS = ("bfloat16", *BITS)
# For each token and each value of a state: a decay, an update and an output, and the delta rule's prediction.
RECURRENCE_OPERATIONS = {"delta": 7, "mamba": 5}


class Step(NamedTuple):
    """A step in which each sequence computes the same number of tokens."""

    sequences: int
    new: int
    depth: int  # the mean context in a decode, or the length of the prompts in a prefill
    experts_read: float = 1  # the share of a layer's experts that any token chooses


STEPS = {"prefill": Step(4, PROMPT, PROMPT)}
STEPS |= {f"decode x{batch}": Step(batch, 1, PROMPT + NEW_TOKENS // 2) for batch in (1, 8, 32)}


class Rates(NamedTuple):
    """Bytes or operations a second."""

    read: float
    weights: float  # in the arithmetic of the model's matrices
    attention: float
    recurrence: float

    @classmethod
    def sample(cls, ceilings: Ceilings, weights: str) -> "Rates":
        return cls(ceilings.bytes_per_second(), *map(ceilings.operations_per_second, (weights, "bfloat16", "float32")))

    @classmethod
    def median(cls, samples: Iterable["Rates"]) -> "Rates":
        return cls._make(map(median, zip(*samples, strict=True)))

    def describe(self) -> str:
        return f"read {self.read / 1e9:.1f} GB/s, multiply-add {self.weights / 1e9:.0f} GOP/s"


def prompts_for(batch: int) -> list[list[int]]:
    """They are always the same, since the experts that a batch chooses depend much on its prompts."""
    generator = random.Random(batch)
    return [generator.choices(range(100, 40000), k=PROMPT) for _ in range(batch)]


def with_chosen_experts(model: str, weights: str, steps: list[Step]) -> list[Step]:
    """Runs each step's requests, and fills in the mean share of experts that its layers chose."""
    sort_by_expert = CpuBackend.sort_by_expert
    chosen: list[tuple[int, float]] = []  # a step's tokens, and one layer's share

    def recording(backend, choices, experts, live):
        dispatch, served = sort_by_expert(backend, choices, experts, live)
        jax.debug.callback(lambda *pair: chosen.append(tuple(map(float, pair))), live, jnp.mean(dispatch.counts > 0))
        return dispatch, served

    def share(step: Step) -> float:
        chosen.clear()
        generate(llm, prompts_for(step.sequences), 1 + NEW_TOKENS if step.new == 1 else 1)
        return mean(share for tokens, share in chosen if tokens == step.sequences * step.new)

    settings = {"quantization": weights if weights in BITS else None, "max_model_len": 2 * PROMPT}
    with mock.patch.object(CpuBackend, "sort_by_expert", recording), LLM(model, **settings) as llm:
        return [step._replace(experts_read=share(step)) for step in steps]


def weight_cost(model: Decoder, weights: str, step: Step) -> tuple[float, float]:
    """The bytes and the operations of a step's products. A prefill's few rows of logits are left out."""
    architecture = model.architecture
    top = max(layer.experts.per_token if layer.experts else 0 for layer in architecture.layers)
    size = 0.0
    operations = 0.0
    for path, module in modules_of(model).items():
        is_table = module is model.position_embedding or getattr(module, "split", None) == "vocabulary"
        if is_table and not (module is model.unembedding and step.new == 1):
            continue  # Only a row for each token is looked up.
        is_late = path.startswith("layers.") and int(path.split(".")[1]) >= architecture.caching_depth
        tokens = step.sequences * (1 if is_late else step.new)  # Such a layer runs only where logits are needed.
        count = sum(leaf.size for leaf in jax.tree.leaves(module))
        recipe = weights in BITS and recipe_for(path, module, BITS[weights], architecture)
        is_routed = getattr(module, "experts", 0) and ".mlp." in path
        bytes_per_weight = (recipe.bits + 0.5) / 8 if recipe else 2  # Scales add half a bit to each weight.
        size += count * bytes_per_weight * (step.experts_read if is_routed else 1)
        operations += 2 * count * tokens * (top / module.experts if is_routed else 1)
    return size, operations


def entry_bytes(mixer: MixerKind) -> int:
    """A layer's cache for one token, or its recurrent state. It is 0 for a layer that reads another's keys."""
    layout = PoolLayout(XlaBackend(), devices=1, entries=1, page_size=1, dtype=jnp.bfloat16)
    return weight_bytes(mixer.pool_shapes(layout))


def mixer_cost(mixer: MixerKind, step: Step, rates: Rates) -> tuple[float, float]:
    """The bytes of cache that a layer moves in a step, and the seconds of its arithmetic on them."""
    tokens = step.sequences * step.new
    if mixer.cache_group == "recurrent":
        shapes = [shape for shape in mixer.kernel_shapes(1, 1) if isinstance(shape, RecurrenceShape)]
        operations = sum(RECURRENCE_OPERATIONS[s.rule] * s.heads * s.key_size * s.value_size for s in shapes)
        return 2 * step.sequences * entry_bytes(mixer), tokens * operations / rates.recurrence
    seen = min(step.depth if step.new == 1 else step.depth / 2, mixer.window_tokens or step.depth)
    readers = step.sequences if step.new == 1 else 1  # A long prompt fills a step by itself.
    if isinstance(mixer, LatentAttentionKind):
        features = mixer.heads * (mixer.query_size + mixer.value_size)
    else:
        assert isinstance(mixer, AttentionKind)
        features = 2 * mixer.heads * mixer.head_size
    return readers * seen * entry_bytes(mixer), 2 * tokens * seen * features / rates.attention


def ceiling(model: Decoder, weights: str, step: Step, rates: Rates) -> float:
    """The most tokens a second."""
    size, operations = weight_cost(model, weights, step)
    seconds = operations / rates.weights
    mixers = (mixer for mixer in model.architecture.mixers if mixer.writes_cache or step.new == 1)
    for mixer, count in Counter(mixers).items():
        mixer_size, mixer_seconds = mixer_cost(mixer, step, rates)
        size += count * mixer_size
        seconds += count * mixer_seconds
    return step.sequences * step.new / max(size / rates.read, seconds)


def ceilings_of(name: str, weights: str, depth: int | None = None) -> Callable[[Rates], list[float]]:
    """Returns a function that gives the most tokens a second for each of STEPS, at given rates."""
    model = Decoder(read_architecture(ModelFolder.open(name).config), jnp.bfloat16)
    steps = [step._replace(depth=depth or step.depth) for step in STEPS.values()]
    if any(layer.experts for layer in model.architecture.layers):
        steps = with_chosen_experts(name, weights, steps)
        print("experts chosen:", *(f"{step.experts_read:.0%}" for step in steps))
    return lambda rates: [ceiling(model, weights, step, rates) for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights", choices=WEIGHTS, default="bfloat16")
    parser.add_argument("--depth", type=int, help="of a long prompt, and of the decode after it")
    arguments = parser.parse_args()
    most_at = ceilings_of(arguments.model, arguments.weights, arguments.depth)
    ceilings = Ceilings(CpuBackend.from_environment())
    rates = Rates.median(Rates.sample(ceilings, arguments.weights) for _ in range(21))
    print(rates.describe())
    for name, most in zip(STEPS, most_at(rates), strict=True):
        print(f"{name:10} {most:6.0f} tokens/s")


if __name__ == "__main__":
    main()
