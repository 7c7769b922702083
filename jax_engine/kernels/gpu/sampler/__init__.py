"""The kernels that gpu/sample.py launches."""
