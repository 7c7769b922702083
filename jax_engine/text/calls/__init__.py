"""Splits a model's answer into reasoning, content and tool calls."""

TOOL_PARSERS = ("hermes", "llama3_json", "mistral", "granite")
REASONING_PARSERS = ("deepseek_r1", "qwen3")
