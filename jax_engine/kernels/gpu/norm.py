from jax_engine.kernels.xla.backend import XlaBackend

X = XlaBackend()


def normalize(card, *arguments):
    return X.norm(*arguments)
