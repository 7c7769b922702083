"""Records what transformers makes of each tokenizer folder: `python -m tests.oracle.write_tokenizers`."""

import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from tests.oracle import tokenizer_cases as cases


def observe(folder, is_encoder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    stored = tokenizer.chat_template or {}
    templates = {"default": stored} if isinstance(stored, str) else stored
    ids = [tokenizer.encode(text) for text in cases.TEXTS]
    texts = [tokenizer.decode(each, skip_special_tokens=True) for each in ids]
    seen = cases.behaviour(tokenizer.backend_tokenizer, tokenizer.special_tokens_map, templates)
    if is_encoder:
        seen["encoded"] = cases.encoder_behaviour(tokenizer.backend_tokenizer)
    return seen | {"ids": ids, "texts": texts}


def main():
    lines = []
    for name, case in cases.CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            seen = observe(cases.write(Path(folder), *case), name in cases.ENCODER_CASES)
        lines.append(f"{json.dumps(name)}:{json.dumps(seen, separators=(',', ':'))}")
    cases.GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
