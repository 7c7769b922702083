"""XLA's options for compiling quickly on a CPU, at the cost of slower code, and a guard against compiling at all."""

from contextlib import contextmanager

import jax

UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
UNOPTIMISED["xla_cpu_parallel_codegen_split_count"] = 1
if jax.__version_info__ < (0, 11):
    UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False


@contextmanager
def no_compilation():
    events = []

    def count(event, *_, **__):
        events.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert events == []
