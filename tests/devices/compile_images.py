"""Compiles each family's image encoder for GPUs, at the sizes of a published model.

`.ci/compile` runs these tests. A plain `pytest` does not collect this file.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, SingleDeviceSharding

from jax_engine.core.images import CropFormat
from jax_engine.kernels.choose import choose_backend
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.runner.image_encoder import EncoderRunner
from jax_engine.weights.placement.mesh import AXIS
from jax_engine.weights.placement.place import placed_shapes
from tests.devices import abstract

ONE_LAYER = {"num_hidden_layers": 1}
SIGLIP = ONE_LAYER | {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
# Each family's vision_config, and the most tokens in a crop.
TOWERS = {
    "qwen3_5": ({"depth": 1}, 16384),
    "gemma3": (SIGLIP | {"image_size": 896, "patch_size": 14}, 256),
    "gemma4": (ONE_LAYER | {"use_clipped_linears": True}, 280),
    "gemma4_unified": ({}, 280),
}


@pytest.mark.parametrize("family", TOWERS)
@pytest.mark.parametrize("card", ["H100", "A100"])
def test_an_encoder_compiles_and_its_estimate_covers_each_program(card, family):
    vision_config, most_tokens = TOWERS[family]
    config = {"model_type": family, "text_config": ONE_LAYER, "vision_config": vision_config}
    (device,) = abstract.devices(card)
    backend = choose_backend("gpu", device, False)
    unfilled = Decoder(read_architecture(config, images=True), jnp.bfloat16)
    placed = placed_shapes(unfilled, backend, Mesh(np.array([device]), (AXIS,))).image_encoder
    encoder = EncoderRunner(unfilled, jnp.bfloat16, backend, device, CropFormat(0, most_tokens, (1,) * 3, (0,) * 3))
    encoder.take_weights(jax.tree.map(lambda leaf: leaf.update(sharding=SingleDeviceSharding(device)), placed))
    with abstract.assembled_kernels():
        encoder.compile()
    for program in encoder.executables.values():
        analysis = program.memory_analysis()
        assert analysis.temp_size_in_bytes + analysis.output_size_in_bytes < encoder.working_bytes()
