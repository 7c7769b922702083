"""Compares the decode rate of 32 chats that offer 30 strict tools with that of 32 chats that offer none.

The two take turns in one process, and the ratio is the median of the turns. Both get the same prompt, which does not
list the tools, so the difference is the cost of the grammar and the parser. The model writes a story, so the grammar
stays in free text, as it does for most of an agent's tokens. Only the decode steps are timed.
"""

import argparse
import time
from contextlib import closing
from queue import SimpleQueue
from statistics import median

from benchmarks.agents.admission import functions
from jax_engine import SamplingParams
from jax_engine.api.instance import ModelInstance
from jax_engine.core.config import EngineConfig
from jax_engine.text.chat import ChatEncoder, ChatSettings
from jax_engine.text.conversation import Conversation

MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


def tokens_per_second(instance, prompt, chat, requests):
    """Counts from when every request has its first token until the first one ends."""
    built = [
        instance.validator.request(prompt, chat.params, spare_seed=seed, detokenizer=chat.detokenizer)
        for seed in range(requests)
    ]
    ids = instance.engine.new_ids(requests)
    steps = SimpleQueue()
    instance.engine.submit(ids, built, lambda updates: steps.put((time.perf_counter(), list(updates))))
    begun = set()
    while len(begun) < requests:
        start, updates = steps.get()
        begun.update(update.request_id for update in updates)
    tokens = 0
    while not any(update.finish_reason for update in updates):
        end, updates = steps.get()
        tokens += sum(len(update.token_ids) for update in updates)
    instance.engine.abort(ids)
    instance.engine.call_when_idle(lambda: None).result()
    return tokens / (end - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tools", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=32, help="decoded by each request in a turn")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--tool-call-parser", help="the syntax of the grammar; unset, it is the model's own")
    arguments = parser.parse_args()
    config = EngineConfig(
        model=arguments.model, max_num_seqs=arguments.requests, max_model_len=2048, kv_cache_tokens=16384
    )
    with closing(ModelInstance(config)) as instance:
        settings = ChatSettings(tool_call_parser=arguments.tool_call_parser)
        encoder = ChatEncoder(instance.tokenizer, instance.prompt_encoder, settings)
        tools = [{"type": "function", "function": function} for function in functions(arguments.tools, strict=True)]
        options = {"temperature": 0.7, "max_tokens": arguments.tokens}
        plain = encoder.prepare(Conversation(messages=MESSAGES), SamplingParams(ignore_eos=True, **options))
        # A grammar cannot be used with ignore_eos.
        params = SamplingParams(min_tokens=arguments.tokens, **options)
        strict = encoder.prepare(Conversation(messages=MESSAGES, tools=tools), params, truncates=True)
        prompt = instance.prompt_encoder.encode(plain.prompt, "messages", False)
        _, *turns = (
            [tokens_per_second(instance, prompt, chat, arguments.requests) for chat in (plain, strict)]
            for _ in range(arguments.turns + 1)
        )
    without, with_tools = map(median, zip(*turns, strict=True))
    print(f"no tools: {without:.0f} tokens/s; {arguments.tools} strict tools: {with_tools:.0f} tokens/s")
    ratios = sorted(second / first for first, second in turns)
    print(f"ratio {median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f}")


if __name__ == "__main__":
    main()
