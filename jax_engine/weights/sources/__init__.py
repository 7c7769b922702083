"""The places that weights come from: a Hugging Face checkpoint, a saved one, random values, or a caller's arrays."""
