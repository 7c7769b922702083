"""The calls that each kernel is checked, timed and tuned on. They use only the `Backend` interface."""
