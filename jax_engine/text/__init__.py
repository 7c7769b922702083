"""Between text and tokens: the tokenizer, chat templates, and streaming text with stop strings."""
