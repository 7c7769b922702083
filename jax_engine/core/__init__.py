"""The engine's work on the host: requests, pages and scheduling. Nothing here imports JAX."""
