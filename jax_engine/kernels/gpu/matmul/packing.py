from jax_engine.kernels.xla.backend import XlaBackend

X = XlaBackend()

pack, unpack, rows = X.pack, X.unpack, X.embed
