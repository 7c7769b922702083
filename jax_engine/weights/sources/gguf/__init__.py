"""GGUF, llama.cpp's format, in which one file holds a model's config, tokenizer and weights.

locate.py finds the file and header.py reads its header. small_files.py writes what that describes as transformers'
files in a temporary folder, so the rest of the engine opens it as it does any other. checkpoint.py then offers the
tensors, and blocks.py converts the quantised ones. What differs by family is in model/families/gguf/.
"""
