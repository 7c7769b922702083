"""Mistral Small 3.1 and 3.2 and Ministral 3 as they are published, with a vision tower that is skipped."""

from jax_engine.model.families.common import Wrapper

_PREFIXES = (
    ("model.", "language_model.model."),
    ("model.", "model.language_model."),
    ("model.", "language_model."),  # in a model that was saved without its head
    ("lm_head", "language_model.lm_head"),
)
_TOWERS = (r"^(model\.)?(vision_tower|multi_modal_projector)\.",)
_DEFAULT_TEXT_CONFIG = {
    "vocab_size": 131072,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "tie_word_embeddings": True,
}

# transformers ties the head by default, and unties it on finding a stored one that differs, as Mistral Small's does.
# Here `text_config` decides if the wrapper does not, which gives the same for the published checkpoints.
FAMILY = Wrapper(
    "Mistral3ForConditionalGeneration", ("mistral", "ministral3"), _PREFIXES, _TOWERS, _DEFAULT_TEXT_CONFIG
)
