"""Idefics3 and the first SmolVLM: a Llama that reads images in square tiles."""

from jax_engine.model.encoders.siglip import IDEFICS3_TOWER
from jax_engine.model.families.common import Wrapper

_PREFIXES = (("model.", "model.text_model."), ("model.", "text_model."))

FAMILY = Wrapper(
    "Idefics3ForConditionalGeneration",
    ("llama",),
    _PREFIXES,
    default_text_config={"rms_norm_eps": 1e-5},
    tower=IDEFICS3_TOWER,
)
