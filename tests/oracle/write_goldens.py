"""Writes the golden files with transformers in float32: `python -m tests.oracle.write_goldens [CASE ...]`.

It needs the `oracle` extra. The tests do not.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests import tiny
from tests.oracle import cases


def rounded(tensor):
    return tensor.double().round(decimals=5).tolist()


def model_class(config):
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def write_json(file, values):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(values, separators=(",", ":")) + "\n")


def write_defaults(config):
    for model_type in {config["model_type"], config.get("text_config", config)["model_type"]}:
        write_json(cases.defaults_file(model_type), AutoConfig.for_model(model_type).to_diff_dict())


def load(name, dtype=torch.float32, revision=None):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    config = AutoConfig.from_pretrained(name, revision=revision)
    return model_class(config).from_pretrained(name, revision=revision, dtype=dtype, **eager)


def tiny_golden(case, folder):
    config = cases.TINY[case]
    (folder / "config.json").write_text(json.dumps(config))
    write_defaults(config)
    parsed = AutoConfig.from_pretrained(folder)
    model = model_class(parsed).from_config(parsed)
    model.save_pretrained(folder, save_original_format=not case.endswith("_stacked"))
    saved = json.loads((folder / "config.json").read_text())
    shapes = {name: tuple(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
    tiny.write_model(folder, config, cases.random_tensors(shapes))
    tokens = torch.tensor(cases.TOKENS)
    logits, coarse = (load(folder, dtype)(tokens[None]).logits[0].float() for dtype in (torch.float32, torch.bfloat16))
    logprobs, coarse = (each.log_softmax(-1)[:-1].gather(1, tokens[1:, None])[:, 0] for each in (logits, coarse))
    return {
        "saved_config": saved,
        "shapes": shapes,
        "logits": rounded(logits[:, : cases.KEPT_LOGITS]),
        "logprobs": rounded(logprobs),
        "bfloat16_error": rounded((coarse - logprobs).abs().mean()),
    }


def real_golden(name):
    revision = cases.REAL[name]
    model = load(name, revision=revision)
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    answers = []
    for text in cases.PROMPTS:
        if tokenizer.chat_template:
            messages = cases.chat(text, tokenizer.chat_template)
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(**prompt, max_new_tokens=cases.NEW_TOKENS, **options)
        tokens = result.sequences[0, prompt.input_ids.shape[1] :]
        answers.append(
            {
                "prompt": prompt.input_ids[0].tolist(),
                "tokens": tokens.tolist(),
                "text": tokenizer.decode(tokens, skip_special_tokens=True),
                "logprobs": rounded(torch.cat(result.logits).log_softmax(-1).max(-1).values),
            }
        )
    return {"answers": answers}


@torch.no_grad()
def main(names):
    for name in names or [*cases.TINY, *cases.REAL]:
        with tempfile.TemporaryDirectory() as folder:
            golden = tiny_golden(name, Path(folder)) if name in cases.TINY else real_golden(name)
        write_json(cases.golden_file(name), golden)


if __name__ == "__main__":
    main(sys.argv[1:])
