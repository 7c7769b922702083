"""The maths of a model: its architecture, its layers, and the families that describe it."""
