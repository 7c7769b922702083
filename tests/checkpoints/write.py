"""Writes this release's checkpoints, for every later one to read: `python -m tests.checkpoints.write`.

Run it once for a new format version, with models that need that version, and never replace an earlier version's
folder. The expected logprobs come from the source model, not from the checkpoint.
"""

import json
import shutil
import tempfile
from pathlib import Path

from jax_engine import LLM
from jax_engine.weights.folder import FORMAT_VERSION
from tests import vision
from tests.answers import prompt_logprobs
from tests.oracle import cases


def write(source, target, dtype, **settings):
    with LLM(source, dtype=dtype, kernel_backend="xla", **settings) as llm:
        llm.save(target)
    with LLM(source, dtype="float32", kernel_backend="xla", **settings) as llm:
        expected = {"tokens": cases.TOKENS, "logprobs": prompt_logprobs(llm, cases.TOKENS).round(5).tolist()}
    (target / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        version = Path(scratch, f"version-{FORMAT_VERSION}")  # Orbax records where it wrote.
        source = vision.write_model(Path(scratch, "images"), "idefics3")
        write(source, version / "images", "float32", quantization="int4")
        shutil.copytree(version, Path(__file__).with_name(version.name))
