"""Lowers the complete step for TPUs with JAX alone. That finds what Pallas cannot say to Mosaic, such as a block of an
illegal shape, but not what only libtpu's compiler finds, such as an overflow of VMEM.

`.ci/compile` runs these tests. A plain `pytest` does not collect this file.
"""

from functools import partialmethod

import jax
import pytest
from jax.sharding import AbstractDevice, Mesh
from jax.stages import Lowered, Traced

from jax_engine.weights.placement.mesh import AXIS
from tests.devices.compile_step import DECODE, ENCODERS, STEPS
from tests.devices.targets import HYBRID, LATENT, LLAMA, QWEN, SHARED_KV, Target

KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}
TPU_STEPS = [step for step in STEPS if step[0].platform == "tpu"]
TPU_STEPS += [(Target("v6e", 4, model), DECODE) for model in (HYBRID, LATENT, SHARED_KV)]
TPU_STEPS += [(Target("v6e", 4, model, adapter_slots=8), DECODE) for model in (LLAMA, QWEN)]
TPU_STEPS += [(Target("v6e", 4, LLAMA, cache_dtype=name), DECODE) for name in ("float8_e4m3fn", "int8")]


def programs_that_only_lower(target, monkeypatch):
    devices = jax.devices()[: target.count]
    device = AbstractDevice(KINDS[target.device], 1, "tpu")
    mesh = Mesh(devices, (AXIS,)).abstract_mesh.update(abstract_device=device)
    monkeypatch.setattr(Mesh, "abstract_mesh", mesh)
    monkeypatch.setattr(Traced, "lower", partialmethod(Traced.lower, lowering_platforms=("tpu",)))
    monkeypatch.setattr(Lowered, "compile", lambda lowered: lowered)
    _, programs = target.build(devices)
    return programs


@pytest.mark.parametrize(("target", "tokens"), TPU_STEPS, ids=str)
def test_the_step_lowers_with_mosaic_kernels_where_they_fit(target, tokens, monkeypatch):
    programs = programs_that_only_lower(target, monkeypatch)
    bucket = programs.buckets.holding(tokens)
    forward = programs.forward(bucket).as_text()
    # These models' heads are too large for JAX's kernel, so XLA attends, as it does to an 8-bit cache.
    has_kernel = target.model not in (HYBRID, LATENT, SHARED_KV) and target.cache_dtype == "bfloat16"
    assert ("tpu_custom_call" in forward and "ragged_paged_attention" in forward) == has_kernel
    assert "all_gather" in programs.head(bucket).as_text()


@pytest.mark.parametrize("target", [target for target in ENCODERS if target.platform == "tpu"], ids=str)
def test_an_encoder_lowers_with_its_attention_as_a_loop(target, monkeypatch):
    programs = programs_that_only_lower(target, monkeypatch)
    assert "stablehlo.while" in programs.forward(programs.limits.max_num_batched_tokens).as_text()
