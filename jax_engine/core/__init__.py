"""The host half: requests, pages and scheduling. Nothing here imports JAX."""
