"""Writes the embeddings' golden file with sentence-transformers in float32: `python -m tests.oracle.write_embeddings`.

It needs the `oracle` extra. The tests do not.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.oracle import embedding_cases as cases
from tests.oracle.write_goldens import write_defaults, write_json

OPTIONS = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}


def rounded(array):
    return array.astype(float).round(6).tolist()


def scores(model):
    lengths = [model.preprocess([pair])["input_ids"].shape[1] for pair in cases.PAIRS]
    return {"lengths": lengths, "values": rounded(model.predict(cases.PAIRS, batch_size=1))}


def vectors(model, prompt_name=None):
    prompt = model.prompts.get(prompt_name or model.default_prompt_name, "")
    lengths = [model.preprocess([prompt + text])["input_ids"].shape[1] for text in cases.TEXTS]
    texts = [text for text, length in zip(cases.TEXTS, lengths, strict=True) if length]
    return {"lengths": lengths, "values": rounded(model.encode(texts, prompt_name=prompt_name, batch_size=1))}


def tensor_shapes(config, folder):
    model_class = getattr(transformers, config["architectures"][0])
    model_class(model_class.config_class.from_dict(dict(config))).save_pretrained(folder)
    return {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}


def tiny_golden(name, folder):
    """It also keeps the JSON files as this version of sentence-transformers spells them."""
    case = cases.TINY[name]
    shapes = tensor_shapes(case.config, folder / "random")
    source = str(cases.write_folder(folder / "source", case.config, case.files, shapes))
    is_scorer = name in cases.CROSS_ENCODERS
    model = (CrossEncoder if is_scorer else SentenceTransformer)(source, **OPTIONS)
    golden = scores(model) if is_scorer else vectors(model, case.prompt_name)
    saved = folder / "saved"
    model.save(str(saved), create_model_card=False)
    files = [file for file in sorted(saved.rglob("*.json")) if file.name != "tokenizer.json"]
    saved_files = {file.relative_to(saved).as_posix(): json.loads(file.read_text()) for file in files}
    return golden | {"shapes": shapes, "saved_files": saved_files}


def real_golden(name):
    if name.startswith("cross-encoder/"):
        return scores(CrossEncoder(name, revision=cases.REAL[name], **OPTIONS))
    return vectors(SentenceTransformer(name, revision=cases.REAL[name], **OPTIONS))


def main():
    for model_type in ("bert", "roberta", "xlm-roberta"):
        write_defaults({"model_type": model_type})
    goldens = {name: real_golden(name) for name in cases.REAL}
    for name in cases.TINY:
        with tempfile.TemporaryDirectory() as folder:
            goldens[name] = tiny_golden(name, Path(folder))
    write_json(cases.FILE, goldens)


if __name__ == "__main__":
    main()
