"""Gemma 4's checkpoints that embed images and sound with no towers. The embedder of sound is skipped."""

from jax_engine.model.encoders.gemma4_unified import TOWER
from jax_engine.model.families.common import Wrapper
from jax_engine.model.families.gemma4 import PREFIXES

_AUDIO = (r"^(model\.)?embed_audio\.",)

FAMILY = Wrapper("Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",), PREFIXES, _AUDIO, tower=TOWER)
