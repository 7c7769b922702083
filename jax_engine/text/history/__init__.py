"""Fits a conversation to a chat template, so that all of it reaches the prompt. `fitting.py` is the way in."""
