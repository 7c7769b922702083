"""What the tiny configs of several families share."""

from tests import tiny

# Two and four devices can divide these. There are fewer KV heads than four, so those are repeated.
DIVISIBLE_SIZES = {"num_attention_heads": 8, "head_dim": 16, "intermediate_size": 108}


def family(name, class_name, **settings):
    """A family's tiny config. It leaves out the keys whose defaults differ by family, to test those too."""
    common = {key: value for key, value in tiny.LLAMA.items() if key not in ("rms_norm_eps", "rope_theta")}
    return common | {"model_type": name, "architectures": [class_name], "pad_token_id": 0} | settings


def wrapped(name, class_name, text_config, **settings):
    """A multimodal config around a family's tiny one. `settings` must make the towers tiny too."""
    inner = {key: value for key, value in text_config.items() if key != "architectures"}
    return {"model_type": name, "architectures": [class_name], "text_config": inner} | settings
