"""Ways to ask a model that several test files share."""

import jax
import numpy as np

from jax_engine import SamplingParams
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import load
from jax_engine.weights.sources.choose import open_weights

SMALL = {"kernel_backend": "cpu", "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 32}


def dense_model(path):
    folder = ModelFolder.open(str(path))
    model = Decoder(read_architecture(folder.read_json("config.json")), np.float32)
    return load(model, open_weights(folder, model, quantization=None, dummy=False).checkpoint, jax.device_put)


def dense_logits(path, tokens):
    return np.asarray(jax.jit(lambda model, tokens: model(tokens))(dense_model(path), np.array(tokens)))


def complete(llm, prompts, params, **options):
    return llm.generate([{"prompt_token_ids": list(prompt)} for prompt in prompts], params, use_tqdm=False, **options)


def prompt_logprobs(llm, tokens, **options):
    (result,) = complete(llm, [tokens], SamplingParams(max_tokens=1, prompt_logprobs=0), **options)
    return np.array(
        [scores[token].logprob for token, scores in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)]
    )


def answer(result):
    """Everything that promise 1 covers. Comparing two compares their logprobs exactly."""
    return result.outputs, result.prompt_logprobs


def all_pages_are_back(llm):
    instance = llm._instance
    return instance.engine.loop.cache.usage == 0


def seeded(**options):
    return SamplingParams(**{"seed": 1, "max_tokens": 12, "ignore_eos": True, **options})


def before_steps(monkeypatch, llm, action):
    """Calls `action` on the engine's thread before each step. Returns the list that the plans go into."""
    runner, plans = llm._instance.runner, []
    run = runner.launch

    def watched(plan):
        plans.append(plan)
        action(len(plans))
        return run(plan)

    monkeypatch.setattr(runner, "launch", watched)
    return plans


def totals(results):
    outputs = [output for result in results for output in result.outputs]
    return sum(each.num_accepted_tokens for each in outputs), sum(each.num_draft_tokens for each in outputs)
