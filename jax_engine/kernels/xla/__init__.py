"""Every operation in plain JAX: the reference for the other back ends, and the one that runs anywhere."""
