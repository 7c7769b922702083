"""SmolVLM2, which is Idefics3 under another name."""

from dataclasses import replace

from jax_engine.model.families import idefics3

FAMILY = replace(idefics3.FAMILY, class_name="SmolVLMForConditionalGeneration")
