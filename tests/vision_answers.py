"""Asks an engine the prompts of tests/vision.py."""

import numpy as np
from PIL import Image

from jax_engine import SamplingParams
from tests import vision

SETTINGS = {"dtype": "float32", "kernel_backend": "cpu", "max_model_len": 512, "max_num_seqs": 4}
SETTINGS |= {"max_num_batched_tokens": 21}


def answers(llm, prompts=vision.PROMPTS, count=vision.NEW_TOKENS):
    """For each prompt, what a golden file holds."""
    chats = [
        vision.chat(key, lambda pixels: {"type": "image_pil", "image_pil": Image.fromarray(pixels)}, prompts)
        for key in prompts
    ]
    params = SamplingParams(temperature=0, max_tokens=count, logprobs=0, ignore_eos=True)
    found = {}
    for key, result in zip(prompts, llm.chat(chats, params, use_tqdm=False), strict=True):
        (output,) = result.outputs
        logprobs = [scores[token].logprob for token, scores in zip(output.token_ids, output.logprobs, strict=True)]
        found[key] = {"tokens": result.prompt_token_ids, "answer": list(output.token_ids), "logprobs": logprobs}
    return found


def assert_golden_answers(llm, name):
    golden = vision.golden(name)["prompts"]
    prompts = vision.REAL_PROMPTS if name == vision.REAL else vision.PROMPTS
    for key, found in answers(llm, prompts, max(len(each["answer"]) for each in golden.values())).items():
        assert found["tokens"] == golden[key]["tokens"]
        assert found["answer"] == golden[key]["answer"]
        np.testing.assert_allclose(found["logprobs"], golden[key]["logprobs"], atol=3e-4, err_msg=key)
