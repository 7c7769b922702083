from jax_engine.kernels.xla.backend import XlaBackend

X = XlaBackend()


def route_and_sort(card, *arguments):
    return X.route_and_sort(*arguments)


def combine(card, *arguments):
    return X.combine(*arguments)
