"""Batch files: each line goes through the server's translation, and a job that was stopped can be finished."""
