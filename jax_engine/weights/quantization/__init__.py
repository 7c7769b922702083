"""Quantises matrices on load, and reads those that GPTQ, AWQ and compressed-tensors have quantised."""
