"""The device half: it turns a step plan into a step result."""
