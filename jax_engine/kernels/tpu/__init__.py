"""The TPU back end: JAX's own attention and grouped matmul kernels, and XLA for the rest."""
