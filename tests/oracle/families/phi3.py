"""Phi-4-mini, whose long RoPE turns three quarters of a head. The golden tokens fit in its original context."""

from tests.oracle.configs import family

SHORT = [1.0, 1.1, 1.3, 1.6, 2.0, 2.5]
LONG = [1.2, 2.0, 4.5, 9.0, 13.0, 16.0]
SETTINGS = {"hidden_size": 96, "head_dim": 16, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 64}
ROPE = {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}

TINY = {"phi3_longrope": family("phi3", "Phi3ForCausalLM", **SETTINGS, rope_scaling=ROPE, tie_word_embeddings=True)}
THOROUGH = []
