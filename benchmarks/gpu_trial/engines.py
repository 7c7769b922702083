"""Starts an `LLM` on random weights, and lets a job see and change the steps that it launches."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from tokenizers import Tokenizer, models

from benchmarks.gpu_trial.random_arrays import DeviceCheckpoint
from benchmarks.gpu_trial.trial import Trial
from jax_engine import LLM, RequestOutput, SamplingParams
from jax_engine.core.plan import StepPlan
from jax_engine.kernels.interface import Backend
from jax_engine.runner import start
from jax_engine.runner.runner import Runner

_CONFIGS = Path(__file__).parents[2] / "tests" / "devices" / "configs"


class Model(NamedTuple):
    """A published model's config, to be run with random weights."""

    published: str
    quantization: str | None = None
    changes: tuple[tuple[str, Any], ...] = ()  # to its config.json

    @property
    def name(self) -> str:
        return f"{self.published} {self.quantization or 'bf16'}"


def start_engine(trial: Trial, model: Model, backend: Backend, **settings: Any) -> LLM:
    config = json.loads((_CONFIGS / f"{model.published}.json").read_text()) | dict(model.changes)
    # The engine never samples an id that has no token.
    tokenizer = Tokenizer(models.WordLevel({str(id): id for id in range(config["vocab_size"])}, unk_token="0"))
    checkpoint = DeviceCheckpoint(config["num_hidden_layers"])
    with (
        TemporaryDirectory(dir=trial.scratch) as folder,
        mock.patch.object(start, "choose_backend", return_value=backend),
        mock.patch("jax_engine.weights.sources.choose.DummyCheckpoint", return_value=checkpoint),
    ):
        Path(folder, "config.json").write_text(json.dumps(config))
        tokenizer.save(f"{folder}/tokenizer.json")
        return LLM(folder, load_format="dummy", quantization=model.quantization, **trial.sizes.settings | settings)


def runner_of(llm: LLM) -> Runner:
    return llm._instance.runner


def random_prompts(llm: LLM, lengths: Sequence[int], seed: int) -> list[list[int]]:
    random = np.random.default_rng(seed)
    vocabulary = runner_of(llm).programs.architecture.vocabulary
    return [random.integers(vocabulary, size=length).tolist() for length in lengths]


def generate(llm: LLM, prompts: list[list[int]], tokens: int, **options: Any) -> list[RequestOutput]:
    """Generates greedily by default. A prompt's first token is its seed, so the seed does not depend on the batch."""
    options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True} | options
    params = [SamplingParams(seed=prompt[0], **options) for prompt in prompts]
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    if failed := [result.outputs[0] for result in results if result.outputs[0].finish_reason == "error"]:
        raise RuntimeError(f"{len(failed)} requests failed: {failed[0].stop_reason}")
    return results


@contextmanager
def edited_steps(llm: LLM, edit: Callable[[StepPlan], StepPlan]) -> Iterator[None]:
    launch = runner_of(llm).launch
    with mock.patch.object(runner_of(llm), "launch", lambda plan, *bucket: launch(edit(plan), *bucket)):
        yield


def only_buckets(llm: LLM, *sizes: int) -> AbstractContextManager[Any]:
    """Pads every step to a bucket that holds one of `sizes`, or else to the largest, so that few are compiled."""
    runner = runner_of(llm)
    launch = runner.launch
    buckets = runner.programs.buckets
    largest = buckets.sizes[-1]
    allowed = sorted({largest, *(buckets.holding(min(size, largest)) for size in sizes)})
    runner.warm_up(allowed)

    def padded(plan: StepPlan) -> Any:
        return launch(plan, next(bucket for bucket in allowed if bucket >= len(plan.tokens)))

    return mock.patch.object(runner, "launch", padded)
