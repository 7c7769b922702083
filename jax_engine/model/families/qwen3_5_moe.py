"""The mixtures of Qwen3.5 and Qwen3.6 as they are published, with a vision tower."""

from jax_engine.model.encoders.qwen3_5 import TOWER
from jax_engine.model.families.common import Wrapper
from jax_engine.model.families.qwen3_5_text import PREFIXES

FAMILY = Wrapper("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",), PREFIXES, tower=TOWER)
