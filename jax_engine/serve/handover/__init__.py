"""Disaggregated prefill: a prefill worker holds a prompt's KV pages, and a decode worker pulls them."""
