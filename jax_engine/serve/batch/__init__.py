"""Batch files: each line goes through the server's route handlers, and a job that was stopped can be finished."""
