"""Batch jobs on tables: each row becomes a request, and comes back with its answer in further columns."""
