"""Runs a back end's grouped matmul, and compares each row with a dense product in NumPy."""

from functools import cache

import jax
import numpy as np

from tests.kernels.matrices import EVERY_ROUNDING, exact_inputs


@cache
def grouped(backend, experts):
    def run(x, packed, choices, live):
        dispatch, served = backend.sort_by_expert(choices, experts, live)
        return backend.grouped_linear(x, packed, dispatch).reshape(*choices.shape, -1), served

    return jax.jit(run, compiler_options=EVERY_ROUNDING)


def check_grouped(backend, packed, values, experts, choices, live=None, tolerance=1e-4, x=None):
    """Compares each served row with its token times its expert's dequantised matrix. Returns which are served."""
    choices = np.array(choices, np.int32)
    live = len(choices) if live is None else live
    x = exact_inputs(np.random.default_rng(0), len(choices), packed.inputs) if x is None else x
    got, served = jax.device_get(grouped(backend, experts)(x, packed, choices, np.int32(live)))
    np.testing.assert_array_equal(served, (choices >= 0) & (choices < experts) & (np.arange(len(x)) < live)[:, None])
    for expert in set(choices[served].tolist()):
        tokens, places = np.nonzero(served & (choices == expert))
        np.testing.assert_allclose(got[tokens, places], x[tokens] @ values(expert).T, atol=tolerance)
    return served


ROUTINGS = {
    "2 tokens at top 4": [[0, 3, 5, 7], [7, 1, 2, 6]],
    "17 tokens": [[token % 8] if token else [7] for token in range(17)],
    "17 tokens, all to the last expert": [[7]] * 17,
    "17 tokens, only the first and last experts": [[0]] + [[7]] * 16,
    "one row each, which needs the most tiles": [[0, 1, 2, 3], [4, 5, 6, 7]],
    "ids of -1 and of the expert count": [[0, 8, 5, 7], [7, -1, 2**31 - 1, 6]],
}
