"""Times SmolVLM from a photograph's file to the first token, and then for a second question about that photograph.

Run it with a Python that has the engine. Every engine runs in bfloat16 with its default settings, and the first
photograph is not counted, since an engine may compile for it.
"""

import argparse
import io
import time
from importlib import import_module
from statistics import median

from huggingface_hub import snapshot_download
from PIL import Image

from benchmarks.engine.photographs import SIZE, photograph

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "<|im_start|>User:<image>{}<end_of_utterance>\nAssistant:"
QUESTIONS = ("What is in this photograph?", "Which colour does it have most of?")


def with_llm(name, folder):
    """jax-engine has vLLM's interface."""
    engine = import_module(name)
    llm = engine.LLM(folder, dtype="bfloat16")
    params = engine.SamplingParams(temperature=0, max_tokens=1)

    def ask(prompt, image):
        (output,) = llm.generate({"prompt": prompt, "multi_modal_data": {"image": image}}, params, use_tqdm=False)
        return len(output.prompt_token_ids)

    return ask


def with_transformers(folder):
    transformers = import_module("transformers")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="bfloat16")

    def ask(prompt, image):
        inputs = processor(text=prompt, images=[image], return_tensors="pt").to(model.dtype)
        model.generate(**inputs, do_sample=False, max_new_tokens=1)
        return inputs["input_ids"].shape[1]

    return ask


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", nargs="?", choices=["jax_engine", "vllm", "transformers"], default="jax_engine")
    parser.add_argument("--size", type=int, nargs=2, default=SIZE, metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--photographs", type=int, default=3)
    arguments = parser.parse_args()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    ask = with_transformers(folder) if arguments.engine == "transformers" else with_llm(arguments.engine, folder)
    seconds = {question: [] for question in QUESTIONS}
    for seed in range(1 + arguments.photographs):
        file = photograph(seed, tuple(arguments.size))
        for question in QUESTIONS:
            start = time.perf_counter()
            tokens = ask(PROMPT.format(question), Image.open(io.BytesIO(file)))
            seconds[question].append(time.perf_counter() - start)
    print(f"{arguments.engine}: {tokens} prompt tokens")
    for name, (_, *times) in zip(("first", "second"), seconds.values(), strict=True):
        print(f"{name} question: {median(times):.3f} s ({min(times):.3f} to {max(times):.3f})")


if __name__ == "__main__":
    main()
