"""Gemma 4 as it is published. Its audio tower is skipped."""

from jax_engine.model.encoders.gemma4 import TOWER
from jax_engine.model.families.common import Wrapper

PREFIXES = (("model.", "model.language_model."), ("model.", "language_model."))
_AUDIO = (r"^(model\.)?(audio_tower|embed_audio)\.",)

FAMILY = Wrapper("Gemma4ForConditionalGeneration", ("gemma4_text",), PREFIXES, _AUDIO, tower=TOWER)
