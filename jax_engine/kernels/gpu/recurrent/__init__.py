"""Kernels for the layers that keep a recurrent state: the short convolution, the recurrence and the norm after it."""
