"""Gemma 4's checkpoints that embed images and sound with no towers. Those embedders are skipped."""

from jax_engine.model.families.common import Wrapper
from jax_engine.model.families.gemma4 import PREFIXES

_EMBEDDERS = (r"^(model\.)?(vision_embedder|embed_vision|embed_audio)\.",)

FAMILY = Wrapper("Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",), PREFIXES, _EMBEDDERS)
