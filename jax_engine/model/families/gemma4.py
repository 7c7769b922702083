"""Gemma 4 as it is published, with vision and audio towers that are skipped."""

from jax_engine.model.families.common import Wrapper

PREFIXES = (("model.", "model.language_model."), ("model.", "language_model."))
_TOWERS = (r"^(model\.)?(vision_tower|audio_tower|embed_vision|embed_audio)\.",)

FAMILY = Wrapper("Gemma4ForConditionalGeneration", ("gemma4_text",), PREFIXES, _TOWERS)
