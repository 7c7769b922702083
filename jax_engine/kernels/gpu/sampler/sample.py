from jax_engine.kernels.xla.backend import XlaBackend

X = XlaBackend()


def sample(card, *arguments):
    return X.sample(*arguments)
