"""Compiles the sampler for each card, and reads its machine code."""

import re

import jax
import jax.numpy as jnp
import pytest

from jax_engine.core.plan import MAX_LOGIT_BIASES, ROW
from jax_engine.kernels.gpu.backend import GpuBackend
from jax_engine.kernels.interface import LogitEdits, SamplingOptions
from tests.devices import abstract

Shape = jax.ShapeDtypeStruct


@pytest.mark.parametrize("card", abstract.GPUS)
def test_the_sampler_is_four_kernels_that_the_host_never_waits_for(card):
    """Whole steps are compiled with even vocabularies and raw logprobs, so this has neither."""
    rows, vocabulary = 512, 262_143

    def sample(card, *arrays):
        return GpuBackend(card).sample(*arrays, top_count=20, processed_logprobs=True)

    options = SamplingOptions(**{name: Shape((rows,), ROW[name]) for name in ROW.names})
    edits = LogitEdits(
        allowed=Shape((rows, -(-vocabulary // 32)), jnp.uint32),
        bias_ids=Shape((rows, MAX_LOGIT_BIASES), jnp.int32),
        bias_values=Shape((rows, MAX_LOGIT_BIASES), jnp.float32),
        history=Shape((30_000, 16), jnp.int32),
        history_pages=Shape((rows, 8192), jnp.int32),
    )
    shapes = Shape((rows, vocabulary), jnp.float32), options, edits, Shape((), jnp.int32)
    program, kernels = abstract.compile_for(card, sample, *shapes, disassemble=True)

    entry = program.as_text().partition("\nENTRY ")[2]
    operations = re.findall(r"(?m)^ +(?:ROOT )?%\S+ = .*? ([a-z-]+)\(", entry)
    launches = [name for name in operations if name not in {"parameter", "bitcast", "get-tuple-element", "tuple"}]
    # XLA makes the table of options, and turns `valid` into booleans.
    assert launches == ["fusion", *["custom-call"] * 4, "fusion"]
    assert [kernel for kernel in kernels if kernel.spilled_bytes] == []

    code = {kernel.name.removeprefix("sample_"): kernel.code for kernel in kernels if kernel.is_mosaic}
    assert sorted(code) == ["band", "finish", "histogram", "scan"]
    # A row of an odd vocabulary is not aligned for a wider load.
    assert set(re.findall(r"\bLD\.E[.\w]*", code["scan"])) == {"LD.E"}
    assert "MUFU.LG2" in code["scan"]
    atomics = re.findall(r"\b(?:ATOM[SG]?|REDG?)\.[.\w]+", "".join(code.values()))
    assert atomics and not [atomic for atomic in atomics if "F32" in atomic or "CAS" in atomic]
