"""XLA's options for compiling quickly on a CPU, at the cost of slower code."""

import jax

UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
UNOPTIMISED["xla_cpu_parallel_codegen_split_count"] = 1
if jax.__version_info__ < (0, 11):
    UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False
