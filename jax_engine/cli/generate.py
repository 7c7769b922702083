"""Answer one prompt, streaming the text."""

import argparse
import sys
import time
from contextlib import closing
from itertools import chain
from queue import SimpleQueue

from jax_engine.cli.flags import add_engine_settings, add_flag, engine_config, given
from jax_engine.core.request import Request
from jax_engine.core.sampling import SamplingParams
from jax_engine.core.updates import Update
from jax_engine.instance import Instance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_settings(parser)
    parser.add_argument("prompt", help="the user's message; - reads it from standard input")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", help="a system message")
    form.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    sampling = parser.add_argument_group(
        "sampling", "A default in brackets applies unless the model's generation_config.json has one."
    )
    add_flag(sampling, "max_tokens", int, default=512, help="the longest answer [512]")
    add_flag(sampling, "temperature", float, help="0 is greedy [0]")
    add_flag(sampling, "top_p", float, help="keep the best tokens that make up this probability [1]")
    add_flag(sampling, "top_k", int, help="keep this many of the best tokens [all]")
    add_flag(sampling, "min_p", float, help="drop tokens below this share of the best one's probability [0]")
    add_flag(sampling, "repetition_penalty", float, help="above 1 discourages tokens seen before [1]")
    add_flag(sampling, "stop", str, action="append", help="end the answer at this text; may be repeated")


def _request(instance: Instance, prompt: str, arguments: argparse.Namespace) -> Request:
    if arguments.raw:
        tokens = instance.tokenizer.encode(prompt)
    elif not instance.tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template; pass --raw to continue the prompt as it is")
    else:
        messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        messages.append({"role": "user", "content": prompt})
        tokens = instance.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    options = given(arguments, SamplingParams)
    # Asking for a filter or a seed is asking to sample.
    samples = options.keys() & {"top_p", "top_k", "min_p", "seed"}
    params = SamplingParams(**{"temperature": 1.0 if samples else 0.0, **instance.sampling_defaults, **options})
    return instance.door.request(tokens, params, spare_seed=next(instance.spare_seeds()), prompt_field="the prompt")


def _stream(instance: Instance, request: Request) -> None:
    steps: SimpleQueue[list[Update]] = SimpleQueue()
    start, times = time.perf_counter(), []
    instance.engine.submit(instance.engine.new_ids(1), [request], steps.put)
    for update in chain.from_iterable(iter(steps.get, None)):
        times.append(time.perf_counter())
        print(update.text, end="\n" if update.finish_reason else "", flush=True)
        if update.finish_reason == "error":
            raise ValueError(update.stop_reason)
        if update.finish_reason:
            break
    rate = f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
    cut = "; cut short by --max-tokens or the context" if update.finish_reason == "length" else ""
    drafts = f"; {update.accepted} of {update.drafted} drafts accepted" if update.drafted else ""
    print(
        f"[{len(request.prompt)} prompt tokens in {times[0] - start:.2f} s, {len(times)} new tokens{rate}"
        f"{drafts}{cut}]",
        file=sys.stderr,
    )


def run(arguments: argparse.Namespace) -> None:
    config = engine_config(arguments, max_num_seqs=1)
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    with closing(Instance(config)) as instance:
        request = _request(instance, prompt, arguments)
        # Compiling first keeps it out of the speeds. The steps are whole chunks, the rest of the prompt, and one token.
        length, chunk = len(request.prompt), instance.limits.max_num_batched_tokens
        instance.warm_up([min(length, chunk), length % chunk, 1])
        _stream(instance, request)
