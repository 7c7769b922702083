"""Ways to ask an `LLM` that several test files share."""

import numpy as np

from jax_engine import SamplingParams


def complete(llm, prompts, params):
    return llm.generate([{"prompt_token_ids": list(prompt)} for prompt in prompts], params, use_tqdm=False)


def prompt_logprobs(llm, tokens):
    (result,) = complete(llm, [tokens], SamplingParams(max_tokens=1, prompt_logprobs=0))
    return np.array(
        [scores[token].logprob for token, scores in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)]
    )


def answer(result):
    """Everything that promise 1 covers. Comparing two compares their logprobs exactly."""
    return result.outputs, result.prompt_logprobs


def all_pages_are_back(llm):
    instance = llm._instance
    return instance.engine.loop.scheduler.pool.available == instance.limits.pages
