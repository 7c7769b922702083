"""Pallas kernels for NVIDIA GPUs, written in Mosaic GPU. One source serves each card from Ampere to Blackwell."""
