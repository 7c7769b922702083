"""Tiny base models, PEFT folders for them, and the logprobs that PEFT gives. A case is a key of `ADAPTERS`."""

import jax
import numpy as np

from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from tests import tiny
from tests.oracle import adapter_cases, cases
from tests.oracle.adapter_cases import ADAPTERS


def write_base(folder, case="llama"):
    """For the cases that start with "llama", this is the model of the `tiny_folder` fixture."""
    return cases.write_tiny(folder, ADAPTERS[case][0])


def unfilled_base(case="llama", dtype=np.float32):
    return Decoder(read_architecture(cases.TINY[ADAPTERS[case][0]]), dtype)


def adapter_tensors(case="llama", seed=0):
    return adapter_cases.random_tensors(adapter_cases.golden(case)["shapes"], seed)


def write_adapter(folder, case="llama", seed=0, tensors=None, **config_changes):
    """Each seed gives another adapter of the same shapes. `peft_logprobs` are those of seed 0."""
    config = adapter_cases.golden(case)["config"] | config_changes
    return adapter_cases.write_folder(folder, config, adapter_tensors(case, seed) if tensors is None else tensors)


def peft_logprobs(case="llama"):
    """Of each of `cases.TOKENS` but the first, in float32, as `tests.answers.prompt_logprobs` gives them."""
    return np.array(adapter_cases.golden(case)["logprobs"])


def trained(adapter, seed=0):
    """The adapter with random values in place of its own, so that it changes the answer."""
    return jax.tree.map_with_path(lambda path, leaf: tiny.random_tensor(f"{seed} {path}", leaf.shape) / 4, adapter)
