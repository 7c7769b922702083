"""Writes a checkpoint and a batch job with a release, for every later one to open and resume.

Run it once, from a checkout of that release: `PYTHONPATH=. python PATH/TO/write.py FOLDER`. Never replace an earlier
release's folder. It uses only the command, so it runs on any release.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import tiny

CONFIG = tiny.LLAMA | {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "tie_word_embeddings": True}
CONFIG |= {"num_attention_heads": 2, "head_dim": 8}
FLAGS = ["--tokenizer", "tokenizer", "--seed", "7", "--max-tokens", "6", "--max-model-len", "128"]
LINES = [
    {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}},
    {"prompt": 5},
    {"messages": [{"role": "user", "content": "Hi"}]},
    {"prompt": "Once upon a time", "temperature": 0},
    {"custom_id": 4, "messages": [{"role": "user", "content": "Name a fruit."}], "n": 2},
    {"prompt": "Twice upon a time"},
]


def command(folder, *words):
    main = "import sys; from jax_engine.cli.main import main; sys.exit(main())"
    subprocess.run(
        [sys.executable, "-c", main, *words], cwd=folder, env=os.environ | {"PYTHONPATH": os.getcwd()}, check=True
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "tokenizer").mkdir(parents=True)
    tiny.write_tokenizer(folder / "tokenizer")
    (folder / "tokenizer" / "chat_template.jinja").write_text("Q: {{ messages[0].content }}\nA:")
    with tempfile.TemporaryDirectory() as scratch:
        source = tiny.write_model(Path(scratch, "source"), CONFIG)
        (source / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 20}))
        command(scratch, "convert", source, "checkpoint", "--dtype", "float32")  # Orbax records where it wrote.
        shutil.copytree(Path(scratch, "checkpoint"), folder / "checkpoint")
    (folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in LINES))
    command(folder, "batch", "checkpoint", "-i", "in.jsonl", "-o", "whole.jsonl", *FLAGS)
    rows = (folder / "whole.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "half.jsonl").write_bytes(b"".join(rows[:3]) + rows[3][:100])  # as a kill leaves it
