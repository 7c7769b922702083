"""The start-up self-check: an accelerator's kernels prove themselves against XLA before they serve a request."""
