"""The native CPU back end: C++ kernels in native/, called through `jax.ffi` from inside the compiled step."""
