"""The image encoder: its description, its layers, and a file for each kind of tower that checkpoints hold."""
