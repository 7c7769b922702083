"""Shards canonical weights over the mesh and packs them for the kernels, and gathers them back."""
