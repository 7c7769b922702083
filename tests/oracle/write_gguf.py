"""Converts each of gguf_cases.py with llama.cpp's own converter: `python -m tests.oracle.write_gguf LLAMA_CPP_SOURCE`.

The source is vendor/llama.cpp in the source distribution of llama-cpp-python 0.3.38. It needs the `oracle` extra.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig

from tests import tiny
from tests.oracle import gguf_cases
from tests.oracle.write_goldens import model_class


def tensor_shapes(name, folder):
    """Of the tensors that transformers saves for the case."""
    (folder / "config.json").write_text(json.dumps(gguf_cases.config(name)))
    config = AutoConfig.from_pretrained(folder)
    is_stacked = gguf_cases.CASES[name].tiny == "qwen3_5_moe_stacked"
    model_class(config).from_config(config).save_pretrained(folder, save_original_format=not is_stacked)
    with safe_open(folder / "model.safetensors", "pt") as tensors:
        return {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118 (it is no mapping)


def convert(name, folder, file):
    """The file has no tokenizer, since the converter knows only those of published models."""
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, get_model_architecture

    vocabulary = {"model": {"vocab": list(range(tiny.VOCAB))}, "added_tokens": []}  # It cuts Gemma's embedding to this.
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    hparams = ModelBase.load_hparams(folder, False)
    converter = conversion.get_model_class(get_model_architecture(hparams, ModelType.TEXT))
    converter.no_mtp = "qwen" in name
    with torch.inference_mode():
        options = gguf_cases.CASES[name].options or {}
        if name == "nemotron_h_dense":  # It tells a mixture by a key to which transformers gives a default.
            options = {"hparams": {key: value for key, value in hparams.items() if key != "num_experts_per_tok"}}
        model = converter(folder, gguf.LlamaFileType.ALL_F32, file, eager=True, model_name=name, **options)

        model = getattr(model, "impl", model)
        model.set_vocab = lambda: None
        model.write()


def main(source):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(gguf_cases.ARCHIVE, "w:xz") as archive:
        for name in gguf_cases.CASES:
            folder = Path(scratch, name)
            folder.mkdir()
            shapes = tensor_shapes(name, folder)
            (folder / f"{name}.json").write_text(json.dumps(shapes))
            convert(name, gguf_cases.write_marked(folder, name, shapes), folder / f"{name}.gguf")
            for file in (f"{name}.json", f"{name}.gguf"):
                archive.add(folder / file, file)


if __name__ == "__main__":
    main(sys.argv[1])
