"""Compares the speed of generation with and without each drafter, and with and without a JSON schema.

The engines live in one process and take turns, so a change in the machine's speed affects them alike. A time runs from
submission to the last token, prompt included, and every answer is checked to be the same as without speculation.
"""

import argparse
import time
from dataclasses import replace
from statistics import median

from jax_engine import LLM, SamplingParams, StructuredOutputsParams

PASSAGE = (
    "The harbour town woke early on market days. Fishermen hauled their crates up the stone steps before sunrise, "
    "while bakers propped open their doors to let the ovens cool. By seven the square was full of carts, and the "
    "clock on the old customs house, which had been slow for as long as anyone could remember, was ignored by all. "
    "Anna sold honey and candles from a stall beside the fountain. She knew most of her customers by name, and kept a"
    " small notebook of what each of them owed. In winter, when the boats stayed in, she let the debts run until "
    "spring."
)
QUOTES = [f"Repeat this text word for word.\n\n{PASSAGE}", f"Rewrite this text, changing Anna to Maria.\n\n{PASSAGE}"]
TOPICS = ["the sky is blue", "bread rises", "the sea is salty", "leaves change colour", "ice floats", "cats purr"]
TOPICS += ["we have seasons", "iron rusts"]
STYLES = ["Explain why {}.", "Tell a child why {}.", "Write a short essay on why {}.", "Give three reasons why {}."]
CHATS = [style.format(topic) for style in STYLES for topic in TOPICS]
FIELDS = {"name": "string", "age": "integer", "city": "string", "biography": "string"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
PEOPLE = [f"Describe a fictional {job} in JSON, with {', '.join(FIELDS)}." for job in ("sailor", "painter", "doctor")]

GREEDY = SamplingParams(temperature=0, max_tokens=128)
SAMPLED = SamplingParams(temperature=0.7, seed=0, max_tokens=128)
WORK = {  # batches of prompts, their parameters, and the drafters to try
    "quote or edit, 1 request": ([[prompt] for prompt in QUOTES], GREEDY, ["ngram"]),
    "chat, 1 request": ([[prompt] for prompt in CHATS[::11]], GREEDY, ["ngram", "draft_model"]),
    "chat at 0.7, 1 request": ([[prompt] for prompt in CHATS[::11]], SAMPLED, ["ngram", "draft_model"]),
    "chat at 0.7, 32 requests": ([CHATS], replace(SAMPLED, max_tokens=64), ["ngram", "draft_model"]),
}


def run(llm, batch, params):
    llm.reset_prefix_cache()
    start = time.perf_counter()
    results = llm.chat([[{"role": "user", "content": prompt}] for prompt in batch], params, use_tqdm=False)
    return time.perf_counter() - start, [result.outputs[0] for result in results]


def compare(name, batches, contenders, repeats):
    """`contenders` maps names to an engine and parameters. The first is the baseline."""
    rates = {label: [] for label in contenders}
    outputs = {}
    for _ in range(repeats):
        turns = [{label: run(llm, batch, params) for label, (llm, params) in contenders.items()} for batch in batches]
        for label in contenders:
            outputs[label] = [output for turn in turns for output in turn[label][1]]
            tokens = sum(len(output.token_ids) for output in outputs[label])
            seconds = sum(turn[label][0] for turn in turns)
            rates[label].append(tokens / seconds)
    baseline, *others = contenders
    for label in others:
        has_same_params = contenders[label][1] == contenders[baseline][1]
        assert outputs[label] == outputs[baseline] or not has_same_params
        ratio = median(rate / plain for rate, plain in zip(rates[label], rates[baseline], strict=True))
        accepted = sum(output.num_accepted_tokens for output in outputs[label])
        drafted = sum(output.num_draft_tokens for output in outputs[label])
        speeds = f"{median(rates[baseline]):8.1f} {median(rates[label]):8.1f}"
        print(f"{name:26} {label:12} {speeds} {ratio:6.2f} {accepted:9} {drafted:8}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-quantization", choices=["int8", "int4"], default="int8")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the work whose name holds this text")
    arguments = parser.parse_args()
    configs = {"none": None, "ngram": {"method": "ngram"}}
    configs["draft_model"] = {"model": arguments.draft_model, "quantization": arguments.draft_quantization}
    engines = {
        label: LLM(arguments.model, max_model_len=1024, max_num_seqs=32, speculative_config=config)
        for label, config in configs.items()
    }
    constrained = replace(SAMPLED, structured_outputs=StructuredOutputsParams(json=SCHEMA))
    for llm in engines.values():  # A first run compiles the steps, and builds the tokenizer that grammars use.
        run(llm, QUOTES[:1], replace(constrained, max_tokens=8))
    print(f"{'work':26} {'with':12} {'without':>8} {'tokens/s':>8} {'ratio':>6} {'accepted':>9} {'drafted':>8}")
    for name, (batches, params, drafters) in WORK.items():
        if arguments.only in name:
            contenders = {label: (engines[label], params) for label in ["none", *drafters]}
            compare(name, batches, contenders, arguments.repeats)
    for name, batches in {"JSON, 1 request": [[p] for p in PEOPLE], "JSON, 32 requests": [(PEOPLE * 11)[:32]]}.items():
        if arguments.only in name:  # Both stop at 32 tokens, so that the prompt weighs the same in each.
            pair = {"none": SAMPLED, "schema": constrained}
            contenders = {label: (engines["none"], replace(params, max_tokens=32)) for label, params in pair.items()}
            compare(name, batches, contenders, arguments.repeats)


if __name__ == "__main__":
    main()
