"""`LLM`, and what it takes, gives and does."""
