"""LFM2."""

from tests.oracle.configs import DIVISIBLE_SIZES, family

# The MLPs' width is two thirds of block_ff_dim, multiplied and then rounded up to 112.
MLP = {"block_ff_dim": 130, "block_ffn_dim_multiplier": 1.2, "block_multiple_of": 16}

TINY = {
    "lfm2": family("lfm2", "Lfm2ForCausalLM", **DIVISIBLE_SIZES, **MLP, full_attn_idxs=[1], tie_embedding=True),
    "lfm2_with_biases": family(
        "lfm2",
        "Lfm2ForCausalLM",
        layer_types=["full_attention", "conv"],
        block_auto_adjust_ff_dim=False,
        conv_bias=True,
        conv_L_cache=4,
        norm_eps=1e-3,
    ),
}
THOROUGH = []
