"""Lowers the complete step for TPUs with JAX alone. That finds what Pallas cannot say to Mosaic, such as a block of an
illegal shape, but not what only libtpu's compiler finds, such as an overflow of VMEM.

`.ci/compile` runs these tests. A plain `pytest` does not collect this file.
"""

import jax
import pytest
from jax.sharding import AbstractDevice

from jax_engine.runner.programs import Programs
from tests.devices.compile_step import STEPS

KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}


@pytest.mark.parametrize(("target", "tokens"), [step for step in STEPS if step[0].platform == "tpu"], ids=str)
def test_the_step_lowers_to_mosaic_kernels(target, tokens):
    class Lowering(Programs):
        def _compile(self, function, arguments, out_specs):
            specs = jax.tree.map(lambda shape: shape.sharding.spec, arguments)
            mesh = self.mesh.abstract_mesh.update(abstract_device=AbstractDevice(KINDS[target.device], 1, "tpu"))
            with jax.sharding.use_abstract_mesh(mesh):
                mapped = jax.shard_map(function, in_specs=specs, out_specs=out_specs, check_vma=False)
                shapes = jax.tree.map(lambda shape: jax.ShapeDtypeStruct(shape.shape, shape.dtype), arguments)
                return jax.jit(mapped).trace(*shapes).lower(lowering_platforms=("tpu",))

    _, programs = target.build(jax.devices()[: target.count], Lowering)
    bucket = programs.buckets.holding(tokens)
    forward = programs.forward(bucket).as_text()
    assert "tpu_custom_call" in forward and "ragged_paged_attention" in forward
    assert "all_gather" in programs.head(bucket).as_text()
