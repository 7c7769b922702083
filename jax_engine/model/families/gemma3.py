"""Gemma 3's multimodal checkpoints, with a vision tower that is skipped."""

from jax_engine.model.families.common import Wrapper

# Published checkpoints have the first two. transformers' own modules, and so its state dicts, have the others.
_PREFIXES = (
    ("model.", "language_model.model."),
    ("lm_head", "language_model.lm_head"),
    ("model.", "model.language_model."),
    ("model.", "language_model."),
)
_TOWERS = (r"^(model\.)?(vision_tower|multi_modal_projector)\.",)

FAMILY = Wrapper("Gemma3ForConditionalGeneration", ("gemma3_text",), _PREFIXES, _TOWERS)
