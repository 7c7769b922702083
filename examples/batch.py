"""Answers each line of a text file, as JSONL: `python examples/batch.py MODEL QUESTIONS > answers.jsonl`.

It holds everything in memory. For a job that streams and can be resumed, use `jax-engine batch`.
"""

import json
import sys
from pathlib import Path

from jax_engine import LLM, SamplingParams

model, path = sys.argv[1:]
questions = [line for line in Path(path).read_text(encoding="utf-8-sig").split("\n") if line.strip()]
conversations = [[{"role": "user", "content": question}] for question in questions]

with LLM(model) as llm:
    results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=64))

for question, result in zip(questions, results, strict=True):
    answer = result.outputs[0]
    print(json.dumps({"question": question, "answer": answer.text, "finish_reason": answer.finish_reason}))
