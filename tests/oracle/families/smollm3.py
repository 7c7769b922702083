"""SmolLM3."""

from tests.oracle.configs import family

SETTINGS = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 19, "mlp_bias": True}

TINY = {"smollm3": family("smollm3", "SmolLM3ForCausalLM", **SETTINGS)}
THOROUGH = []
