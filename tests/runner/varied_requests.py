"""Seeded requests of many lengths that between them use most of the sampling options."""

from dataclasses import replace

import numpy as np

from jax_engine import SamplingParams

_random = np.random.default_rng(0)
PROMPTS = [_random.integers(0, 256, length).tolist() for length in (3, 300, 64, 17, 100, 33)]
BASE = SamplingParams(seed=7, max_tokens=40, ignore_eos=True, logprobs=3)
PARAMS = [
    replace(BASE, max_tokens=200, frequency_penalty=0.5, repetition_penalty=1.3),
    replace(BASE, temperature=0, prompt_logprobs=2),
    replace(BASE, top_p=0.8, top_k=30, min_p=0.01, n=3),
    replace(BASE, allowed_token_ids=[5, 9, 200], seed=-(2**63)),
    replace(BASE, logit_bias={4: 3.0, 257: 5.0}, min_tokens=20, ignore_eos=False),
    replace(BASE, temperature=2.0, presence_penalty=-1.0),
]
