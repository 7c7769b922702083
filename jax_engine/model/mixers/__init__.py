"""A mixer is the part of a layer that passes information between tokens. Each kind has a file."""
