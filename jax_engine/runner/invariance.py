"""Refuses `batch_invariant` wherever a request's bits could still depend on the other requests."""

from jax_engine.kernels.interface import Backend


def _obstacle(backend: Backend, dtype: str) -> str | None:
    if backend.name == "xla":
        return "on the XLA back end, whose products round differently in each bucket"
    if backend.name == "tpu":
        return "on a TPU, whose products round differently in each bucket"
    if failed := getattr(backend, "failed", ()):
        return f"while XLA runs {', '.join(failed)}, which failed the self-check"
    if backend.name == "gpu" and dtype == "float32":
        return "on a GPU with dtype float32, whose products are XLA's"
    return None


def require_batch_invariance(backend: Backend, dtype: str) -> None:
    if obstacle := _obstacle(backend, dtype):
        raise ValueError(
            f"batch_invariant is not supported {obstacle}; "
            "it needs the native CPU kernels, or all of the GPU kernels with dtype bfloat16"
        )
