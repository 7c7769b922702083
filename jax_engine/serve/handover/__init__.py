"""Prefill handed to decode: one worker holds a prompt's KV pages, and another pulls them."""
