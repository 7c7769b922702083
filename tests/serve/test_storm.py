"""A storm of legal calls through real gRPC, with speculation on and a tight pool. STORM_REQUESTS sets its size."""

import itertools
import json
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import grpc
import jax
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jax_engine.api.instance import ModelInstance
from jax_engine.core.config import EngineConfig
from jax_engine.core.speculation.draft_model import ModelDrafter
from jax_engine.core.speculation.ngram import NgramDrafter
from jax_engine.core.step_costs import StepCosts
from jax_engine.serve.generated import vllm_engine_pb2 as pb
from tests import tiny
from tests.serve.rig import PATIENCE, Rig, completes, request
from tests.text.grammar.schemas import SCHEMAS

REQUESTS = int(os.environ.get("STORM_REQUESTS", 150))
VOCAB = 8193  # One id more than a whole number of tiles, and of mask words.
CLIENTS = 12
LAST = VOCAB - 1
PAIRS = list(itertools.product(map(chr, range(33, 127)), repeat=2))[: VOCAB - 258]
DOOMED_SEEDS = range(10**6, 10**6 + REQUESTS, 50)
ONLY_ONE_ID = [
    (0, {"choice": {"choices": ["!"]}}),
    (LAST, {"choice": {"choices": ["".join(PAIRS[-1])]}}),
    (0, {"grammar": "start: <[0]>{9}"}),
    (LAST, {"grammar": f"start: <[{LAST}]>{{9}}"}),
    (0, {"logit_bias": {0: 100}, "top_k": 1}),
    (LAST, {"logit_bias": {LAST: 100}, "top_p": 0.5}),
]
STRUCTURES = [{"regex": "(ab|c[0-9])+"}, {"json_object": True}, {"json_schema": json.dumps(SCHEMAS["tool call"])}]
OPTIONS = {
    "temperature": [0, 0.3, 2],
    "top_k": [1, 5, VOCAB],
    "top_p": [0.01, 0.9],
    "min_p": [0.2, 1],
    "repetition_penalty": [0.5, 1.3],
    "frequency_penalty": [-2, 1],
    "presence_penalty": [-1, 2],
    "logprobs": [0, 3],
    "prompt_logprobs": [1],
    "n": [2, 3],
}


def write_model(folder, noise=0):
    config = tiny.LLAMA | {"vocab_size": VOCAB}
    tensors = tiny.llama_tensors(config)
    tensors["lm_head.weight"] += np.float32(noise) * tiny.random_tensor("noise", tensors["lm_head.weight"].shape)
    tiny.write_model(folder, config, tensors)
    spellings = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>", *map("".join, PAIRS)]
    tokenizer = Tokenizer(models.BPE({spelling: id for id, spelling in enumerate(spellings)}, PAIRS))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    assert tokenizer.get_vocab_size() == VOCAB
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Call(NamedTuple):
    request: pb.GenerateRequest
    only_id: int | None = None
    upset: str | None = None  # what its client does after so many responses
    after: int = 0


def random_call(index):
    rng = random.Random(index)
    if 10**6 + index in DOOMED_SEEDS:  # It repeats one token, so any drafter's first draft is accepted.
        return Call(request([5] * 9, f"doomed {index}", seed=10**6 + index, max_tokens=50, logit_bias={5: 100}), 5)
    ids = [0, LAST, tiny.EOS, *rng.sample(range(VOCAB), 3)]
    prompt = [*range(rng.choice([0, 0, 20])), *rng.choices(ids, k=rng.randint(1, 25))]
    params = {name: rng.choice(values) for name, values in OPTIONS.items() if rng.random() < 0.25}
    params |= {"seed": index, "max_tokens": rng.randint(1, 50), "ignore_eos": False}
    only_id = None
    kind = rng.random()
    if kind < 0.2:
        only_id, mask = rng.choice(ONLY_ONE_ID)
        params |= mask | {"frequency_penalty": 0}
    elif kind < 0.4:
        params |= rng.choice(STRUCTURES)
    elif kind < 0.8:  # Few ids, so that n-grams recur and answers stop inside their drafts.
        params |= {"logit_bias": dict.fromkeys(ids, 12), "min_tokens": rng.randint(0, params["max_tokens"])}
        params |= rng.choice([{"ignore_eos": True}, {"stop": ["!!"]}, {"stop_token_ids": [LAST]}])
    upset = rng.choice(["abort", "cancel", *[None] * 8])
    label = rng.choice([f"own {index}", f"reused {rng.randrange(4)}", ""])
    return Call(request(prompt, label, rng.random() < 0.8, **params), only_id, upset, rng.randrange(3))


CALLS = list(map(random_call, range(REQUESTS)))


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    target, draft = (write_model(tmp_path_factory.mktemp("storm"), noise) for noise in (0, 0.3))
    sizes = {"max_model_len": 96, "kv_cache_tokens": 144, "max_num_seqs": 8, "max_num_batched_tokens": 32}
    instance = ModelInstance(
        EngineConfig(target, kernel_backend="cpu", speculative_config={"model": str(draft)}, **sizes)
    )
    instance.engine.close()  # Each rig has its own.
    return instance


@pytest.fixture(scope="module")
def solo_runs(server_loop, instance):
    rig = Rig(server_loop, instance)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepCosts, "knows", lambda *_: False)  # Not even forced tokens are drafted.
        try:
            runs = [completes(rig.stub.Generate(call.request, timeout=PATIENCE)) for call in CALLS]
        finally:
            rig.close()
    assert not any(choice.spec_draft_tokens for run in runs for choice in run)
    return runs


def plant_nan(step, row):
    """Puts a NaN in the head's input, so that the whole row of logits is NaN and only the sampler sees it."""
    index, row = divmod(row, step.tile_rows)
    tile = step.tiles[index]
    hidden = np.array(tile.hidden)
    hidden[row] = np.nan
    step.tiles[index] = tile._replace(hidden=jax.device_put(hidden, tile.hidden.sharding))


def play(rig, call):
    """Returns the responses that came, and the status."""
    stream = rig.stub.Generate(call.request, timeout=PATIENCE)
    responses = []
    try:
        responses += itertools.islice(stream, call.after)
        if call.upset == "abort":
            rig.abort(call.request.request_id, "unknown", call.request.request_id)
        elif call.upset == "cancel":
            stream.cancel()
        responses += stream
    except grpc.RpcError as error:
        return responses, error.code()
    return responses, grpc.StatusCode.OK


def comparable(choice):
    scores = choice.output_logprobs
    return list(itertools.zip_longest(choice.output_ids, scores.token_logprobs, scores.top_logprobs))


def check(call, responses, solo_run, counts):
    for index, expected in enumerate(solo_run):
        chunks = [each.chunk for each in responses if each.HasField("chunk") and each.chunk.index == index]
        streamed = [id for chunk in chunks for id in chunk.token_ids]
        assert streamed == expected.output_ids[: len(streamed)]
    for got in completes(responses):
        expected = solo_run[got.index]
        assert all(0 <= id < VOCAB for id in got.output_ids)
        assert comparable(got) == comparable(expected)[: len(got.output_ids)]
        assert got.spec_accepted_tokens <= min(got.spec_draft_tokens, len(got.output_ids))
        counts.update({got.finish_reason: 1, "drafted": got.spec_draft_tokens, "accepted": got.spec_accepted_tokens})
        if got.finish_reason == "abort":
            assert call.request.request_id.startswith("reused") or (call.upset == "abort" and call.request.request_id)
            continue
        for field in "output_ids", "finish_reason", "matched_token_id", "matched_stop_str", "input_logprobs":
            assert getattr(got, field) == getattr(expected, field)
        if call.only_id is not None:
            assert set(got.output_ids) - {tiny.EOS} == {call.only_id}
            counts[f"only {call.only_id}"] += 1


@pytest.mark.parametrize(("method", "overlap"), [("ngram", True), ("draft_model", False)])
def test_every_request_in_a_storm_gets_its_solo_answer(make_rig, instance, solo_runs, eager_drafts, method, overlap):
    counts = Counter()
    planted = set()
    draft_steps = itertools.count()
    draft_runner = instance.runners[1]

    def launch_drafter(plan):
        step = draft_runner.launch(plan)
        if next(draft_steps) % 9 == 0 and len(plan.rows.tokens):
            plant_nan(step, 0)
            counts["drafter NaNs"] += 1
        return step

    def spoil_the_row_after_a_doomed_draft(step):
        for seed in DOOMED_SEEDS:
            if len(rows := np.flatnonzero(step.plan.rows.options["seed_low"] == seed)) > 1:
                plant_nan(step, rows[1])
                planted.add(seed)
        return step

    drafters = {
        "ngram": lambda _: NgramDrafter(4, range(1, 4)),
        "draft_model": partial(ModelDrafter, 3, draft_runner.programs.limits, launch_drafter),
    }
    rig = make_rig(instance, overlap=overlap, drafter=drafters[method])
    rig.after_launch = spoil_the_row_after_a_doomed_draft
    counts.clear()
    with ThreadPoolExecutor(CLIENTS) as clients:
        outcomes = list(clients.map(partial(play, rig), CALLS))
    rig.wait_until_empty()

    for call, (responses, status), solo_run in zip(CALLS, outcomes, solo_runs, strict=True):
        counts[status.name] += 1
        if call.request.sampling_params.seed in planted:
            assert status == grpc.StatusCode.INTERNAL
        elif not (call.upset == "cancel" and status == grpc.StatusCode.CANCELLED):
            assert status == grpc.StatusCode.OK and len(completes(responses)) == len(solo_run)
        check(call, responses, solo_run, counts)
    counts["preemptions"] = rig.loop.scheduler.preemptions
    print(f"{REQUESTS} requests with {method}: {dict(sorted(counts.items()))}")
    wanted = ["stop", "length", "abort", "CANCELLED", "INTERNAL", "preemptions", "only 0", f"only {LAST}"]
    assert all(counts[name] for name in wanted + ["drafter NaNs"] * (method == "draft_model"))
    assert REQUESTS < counts["accepted"] < counts["drafted"]
    assert rig.health()[1]
