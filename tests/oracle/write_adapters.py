"""Writes the adapters' golden file with PEFT in float32: `python -m tests.oracle.write_adapters`.

It needs the `oracle` extra. The tests do not.
"""

import json
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file

from tests.oracle import adapter_cases, cases
from tests.oracle.write_goldens import load, rounded, write_json


def logprobs(model):
    tokens = torch.tensor(cases.TOKENS)
    logits = model(input_ids=tokens[None]).logits[0]
    return logits.log_softmax(-1)[:-1].gather(1, tokens[1:, None])[:, 0]


def as_peft_saves_it(base, options, folder):
    get_peft_model(load(base), LoraConfig(**options)).save_pretrained(folder, save_embedding_layers=False)
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": "tiny"}
    config = {key: sorted(value) if isinstance(value, list) else value for key, value in config.items()}
    return config, {name: tensor.shape for name, tensor in load_file(folder / "adapter_model.safetensors").items()}


def as_saved_with_transformers_4(base, options):
    """Each expert was a module then, named as in the checkpoint. PEFT converts such an adapter as it loads it."""
    shapes = {}
    for name, shape in cases.golden(base)["shapes"].items():
        if name.split(".")[-2] in options["target_modules"]:
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            shapes[f"{stem}.lora_A.weight"] = (options["r"], shape[1])
            shapes[f"{stem}.lora_B.weight"] = (shape[0], options["r"])
    return {"peft_type": "LORA", **options}, shapes


def golden(name, folder):
    case, options = adapter_cases.ADAPTERS[name]
    base = cases.write_tiny(folder / "base", case)
    adapter = folder / "adapter"
    is_old = name.endswith("one_by_one")
    config, shapes = as_saved_with_transformers_4(case, options) if is_old else as_peft_saves_it(base, options, adapter)
    adapter_cases.write_folder(adapter, config, adapter_cases.random_tensors(shapes))
    adapted = logprobs(PeftModel.from_pretrained(load(base), adapter))
    assert (adapted - torch.tensor(cases.golden(case)["logprobs"])).abs().max() > 0.05, f"{name} changes too little"
    return {"config": config, "shapes": shapes, "logprobs": rounded(adapted)}


@torch.no_grad()
def main():
    goldens = {}
    for name in adapter_cases.ADAPTERS:
        with tempfile.TemporaryDirectory() as folder:
            goldens[name] = golden(name, Path(folder))
    write_json(adapter_cases.FILE, goldens)


if __name__ == "__main__":
    main()
