"""Readers for published quantised checkpoints. Each turns its own layout into the canonical `Quantized`."""
