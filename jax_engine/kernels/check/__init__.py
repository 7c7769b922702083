"""The start-up self-check, which compares an accelerator's kernels with XLA before they serve a request."""
