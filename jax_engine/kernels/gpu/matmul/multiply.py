from jax_engine.kernels.xla.backend import XlaBackend

X = XlaBackend()


def multiply(card, batch_invariant, *arguments):
    return X.linear(*arguments)


def multiply_grouped(card, batch_invariant, *arguments):
    return X.grouped_linear(*arguments)
