"""Pallas kernels for NVIDIA GPUs, lowered through Triton. They share the XLA back end's layouts of weights and pool."""
