"""Gemma 3's multimodal checkpoints, with SigLIP for their images."""

from jax_engine.model.encoders.siglip import GEMMA3_TOWER
from jax_engine.model.families.common import Wrapper

# Published checkpoints have the first two. transformers' own modules, and so its state dicts, have the others.
_PREFIXES = (
    ("model.", "language_model.model."),
    ("lm_head", "language_model.lm_head"),
    ("model.", "model.language_model."),
    ("model.", "language_model."),
)
_POOLING_HEAD = (r"^(model\.)?vision_tower\.(vision_model\.)?head\.",)  # Gemma does not use SigLIP's own.

FAMILY = Wrapper("Gemma3ForConditionalGeneration", ("gemma3_text",), _PREFIXES, _POOLING_HEAD, tower=GEMMA3_TOWER)
