"""What the golden files cover. write_goldens.py makes them with transformers, and the tests read them."""

import json
from pathlib import Path

from tests import tiny

FOLDER = Path(__file__).parent / "goldens"
TOKENS = [(index * index * 7 + index * 31 + 5) % 256 for index in range(56)]
KEPT_LOGITS = 6  # at each position, besides the logprob of the next token


def llama_with_rope(theta=10000.0, **scaling):
    return tiny.LLAMA | {"rope_theta": theta, "rope_scaling": scaling}


# Configs as transformers 4 spelt them. A golden file adds the spelling that transformers 5 saves.
TINY = {
    "llama": tiny.LLAMA,
    "llama_tied_with_biases": tiny.LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama_linear_rope": llama_with_rope(type="linear", factor=4.0),
    "llama_llama3_rope": llama_with_rope(
        500000.0,
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "llama_yarn_rope": llama_with_rope(rope_type="yarn", factor=32.0, original_max_position_embeddings=32),
    "llama_tuned_yarn_rope": llama_with_rope(
        rope_type="yarn",
        factor=4.0,
        original_max_position_embeddings=256,
        beta_fast=8,
        beta_slow=2,
        mscale=2.0,
        mscale_all_dim=0.5,
        truncate=False,
    ),
}

REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that tests whether a number is prime.",
    "Translate into French: “Good morning, how are you?” ☀️",
    "Summarise this. " + "The river rose through the night, and by morning the lower fields were under water. " * 18,
]
NEW_TOKENS = 48


def golden_file(name):
    return FOLDER / f"{name.rpartition('/')[2]}.json"


def golden(name):
    return json.loads(golden_file(name).read_text())


def write_tiny(folder, name, config=None):
    """The case's checkpoint, under the names and shapes that transformers gives its tensors."""
    tensors = {key: tiny.random_tensor(key, tuple(shape)) for key, shape in golden(name)["shapes"].items()}
    return tiny.write_model(folder, config or TINY[name], tensors)
