"""Written by proto/generate.py."""
