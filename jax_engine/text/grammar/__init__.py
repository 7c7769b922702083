"""Structured output with llguidance: a caller's structure is translated, tried, compiled and then followed."""
