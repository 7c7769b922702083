"""Translates JSON bodies to raw requests, and updates to JSON replies. HTTP and batch files share it."""
