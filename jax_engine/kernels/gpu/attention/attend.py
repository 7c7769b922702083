from jax_engine.kernels.xla.backend import XlaBackend

X = XlaBackend()

pool_shape = X.pool_shape


def attend(card, batch_invariant, *arguments):
    return X.norm_and_attend(*arguments)
