"""Runs each of an accelerator's kernels at the model's shapes, and keeps only those that agree with XLA."""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax

from jax_engine.kernels.check.attention import attention_trial, latent_attention_trial
from jax_engine.kernels.check.fallback import Fallback
from jax_engine.kernels.check.products import grouped_trial, linear_trial
from jax_engine.kernels.check.recurrent import convolution_trial, gated_norm_trial, recurrence_trial
from jax_engine.kernels.check.rows import combine_trial, norm_and_linear_trial, norm_trial, routing_trial
from jax_engine.kernels.check.sampling import sampling_trial
from jax_engine.kernels.check.shapes import KernelShapes
from jax_engine.kernels.check.trial import Trial
from jax_engine.kernels.interface import Backend
from jax_engine.kernels.xla.backend import XlaBackend

logger = logging.getLogger(__name__)


def _first_fault(backend: XlaBackend, operation: str, trials: Iterable[Trial], device: jax.Device) -> str | None:
    """Describes the first trial that the operation fails, if any. One that is inherited from XLA is not tried."""
    if getattr(type(backend), operation) is getattr(XlaBackend, operation):
        return None
    reference = Fallback(backend, (operation, "norm", "linear"))  # XLA's `norm_and_linear` calls those two.
    with jax.default_device(device), jax.enable_x64(False):
        for case, run, judge in trials:
            expected = run(reference)  # If this raises, there is nothing to fall back on.
            try:
                fault = judge(run(backend), expected)
            except Exception as error:  # Tracing, lowering, the compiler and the driver each have their own types.
                logger.debug("A kernel raised in the self-check", exc_info=True)
                fault = f"{type(error).__name__}: {error}"
            if fault:
                return f"for {case}, {fault}"
    return None


def self_checked(backend: Backend, shapes: KernelShapes, device: jax.Device, strict: bool) -> Backend:
    """Returns the back end to use, in which XLA replaces each kernel that fails. If `strict`, a failure raises.

    It must run before `pool_shape`, since replacing attention changes the pool's layout.
    """
    if not isinstance(backend, XlaBackend):
        return backend  # The native CPU kernels are not checked.
    after_norms = [packed for packed in shapes.dense if packed.inputs == shapes.width]
    reordered = [packed for packed in after_norms if getattr(packed.weights, "order", None) is not None]
    # Generators, so that only one trial's inputs are in memory for each operation.
    trials: dict[str, Iterable[Trial]] = {
        "linear": (linear_trial(packed, shapes) for packed in shapes.dense),
        "grouped_linear": (grouped_trial(experts, shapes) for experts in shapes.experts),
        "route_and_sort": (routing_trial(router, shapes) for router in shapes.routers),
        "combine": (combine_trial(router, shapes) for router in shapes.routers),
        "norm": map(norm_trial, [shapes]),
        "norm_and_linear": (norm_and_linear_trial(packed, shapes) for packed in reordered),
        "attend": (attention_trial(shape, shapes) for shape in shapes.attention),
        "attend_latent": (latent_attention_trial(shape, shapes) for shape in shapes.latent_attention),
        "convolve": (convolution_trial(shape, shapes) for shape in shapes.convolutions),
        "recur": (recurrence_trial(shape, shapes) for shape in shapes.recurrences),
        "gated_norm": (gated_norm_trial(shape, shapes) for shape in shapes.gated_norms),
        "sample": map(sampling_trial, [shapes]),
    }
    with ThreadPoolExecutor(len(trials)) as threads:  # Most of their time goes to compiling.
        faults = threads.map(partial(_first_fault, backend, device=device), trials, trials.values())
    failed = []
    for operation, fault in zip(trials, faults, strict=True):
        if fault is None:
            continue
        failure = f"The {backend.name} kernel for {operation} failed its self-check on {device.device_kind}: {fault}"
        if strict:
            raise ValueError(f"{failure}\nWith kernel_backend='auto', XLA would run that operation instead.")
        logger.warning("KERNEL FAILURE: XLA will run %s instead, which is much slower. %s", operation, failure)
        failed.append(operation)
    return Fallback(backend, tuple(failed)) if failed else backend
