"""What the golden files cover. write_goldens.py makes them with transformers, and the tests read them."""

import json
import pkgutil
from importlib import import_module
from pathlib import Path

from tests import tiny
from tests.oracle import families
from tests.oracle.configs import DIVISIBLE_SIZES, family
from tests.oracle.families import phi3

FOLDER = Path(__file__).parent / "goldens"
TOKENS = [(index * index * 7 + index * 31 + 5) % 256 for index in range(56)]
KEPT_LOGITS = 6  # A golden file keeps this many logits at each position, besides the next token's logprob.


def llama_with_rope(theta=10000.0, **scaling):
    return tiny.LLAMA | {"rope_theta": theta, "rope_scaling": scaling}


WINDOW = {"sliding_window": 19}  # well short of TOKENS
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 2.0}
GRANITE |= {"head_dim": 12}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 38}
GPT2 = {"model_type": "gpt2", "vocab_size": tiny.VOCAB, "n_embd": 72, "n_head": 6, "n_layer": 2, "n_positions": 128}

# Configs as transformers 4 spelt them. A golden file adds the spelling that transformers 5 saves.
TINY = {
    "llama": tiny.LLAMA,
    "llama_tied_with_biases": tiny.LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama_linear_rope": llama_with_rope(type="linear", factor=4.0),
    "llama_llama3_rope": llama_with_rope(
        500000.0,
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "llama_yarn_rope": llama_with_rope(rope_type="yarn", factor=32.0, original_max_position_embeddings=32),
    "llama_tuned_yarn_rope": llama_with_rope(
        rope_type="yarn",
        factor=4.0,
        original_max_position_embeddings=256,
        beta_fast=8,
        beta_slow=2,
        mscale=2.0,
        mscale_all_dim=0.5,
        truncate=False,
    ),
    "mistral": family("mistral", "MistralForCausalLM", **WINDOW),
    "qwen2": family("qwen2", "Qwen2ForCausalLM", **QWEN_WINDOW, rope_theta=1e6),
    "qwen2_without_its_window": family("qwen2", "Qwen2ForCausalLM", **WINDOW, max_window_layers=0),
    "qwen3": family("qwen3", "Qwen3ForCausalLM", **QWEN_WINDOW, rope_theta=1e6),
    "gemma3_text": family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        **WINDOW,
        sliding_window_pattern=2,
        query_pre_attn_scalar=30,
        rope_local_base_freq=500.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        tie_word_embeddings=True,
    ),
    "phi3": family("phi3", "Phi3ForCausalLM", **WINDOW),
    "granite": family("granite", "GraniteForCausalLM", **GRANITE, attention_bias=True),
    "gpt2": GPT2 | {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS},
    "gpt2_unscaled": GPT2 | {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "scale_attn_weights": False},
    "granitemoe": family("granitemoe", "GraniteMoeForCausalLM", **GRANITE, num_local_experts=5, num_experts_per_tok=2),
    "mixtral": family("mixtral", "MixtralForCausalLM", **WINDOW, num_local_experts=4, num_experts_per_tok=2),
    "qwen2_moe": family(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        **QWEN_WINDOW,
        **QWEN_EXPERTS,
        shared_expert_intermediate_size=50,
        decoder_sparse_step=2,
    ),
    "qwen3_moe": family(
        "qwen3_moe", "Qwen3MoeForCausalLM", **QWEN_WINDOW, **QWEN_EXPERTS, norm_topk_prob=True, mlp_only_layers=[1]
    ),
    "qwen3_moe_stacked": family("qwen3_moe", "Qwen3MoeForCausalLM", **QWEN_EXPERTS),
}

_FILES = [import_module(f"{families.__name__}.{file.name}") for file in pkgutil.iter_modules(families.__path__)]
TINY |= {name: config for file in _FILES for name, config in file.TINY.items()}
THOROUGH = [name for file in _FILES for name in file.THOROUGH]

SLIDING, FULL = "sliding_attention", "full_attention"
LINEAR = {"rope_type": "linear", "factor": 4.0}
GPT2_ALIASES = {"hidden_size": 72, "num_attention_heads": 6, "num_hidden_layers": 2, "max_position_embeddings": 128}
PLAIN_GEMMA_ROPES = {FULL: {"rope_type": "default", "rope_theta": 1e6}, SLIDING: {"rope_theta": 500.0}}

# Changes to a tiny case that mean nothing to transformers. write_spellings.py checks that its logits stay the same.
SAME = {
    "an old class name": ("llama", {"architectures": ["LLaMAForCausalLM"]}),
    "a body's class name": ("gpt2", {"architectures": ["GPT2Model"]}),
    "swish": ("llama", {"hidden_act": "swish"}),
    "gelu_fast": ("gpt2", {"activation_function": "gelu_fast"}),
    "gelu_accurate": ("gpt2", {"activation_function": "gelu_accurate"}),
    "rope_type over type": ("llama_linear_rope", {"rope_scaling": LINEAR | {"type": "dynamic"}}),
    "rope_scaling over rope_parameters": ("llama_linear_rope", {"rope_parameters": {"rope_type": "default"}}),
    "rope_scaling over Gemma's": ("gemma3_text", {"rope_parameters": PLAIN_GEMMA_ROPES}),
    "plain rope_scaling for Phi-3": ("phi3", {"rope_scaling": {"rope_type": "default"}}),
    "an old name for longrope": ("phi3_longrope", {"rope_scaling": phi3.ROPE | {"type": "su"}}),
    "hidden_act for gpt-oss": ("gpt_oss", {"hidden_act": "relu"}),
    "no_rope_layers over its interval": ("smollm3", {"no_rope_layers": [1, 0, 0], "no_rope_layer_interval": 9}),
    "GPT-2's aliases over its own keys": ("gpt2", GPT2_ALIASES | {"n_embd": 8, "n_head": 4, "n_positions": 64}),
    "Llama's keys for GPT-2": ("gpt2", {"num_key_value_heads": 2, "hidden_act": "relu", "rms_norm_eps": 1.0}),
    "num_experts over num_local_experts": ("mixtral", {"num_experts": 4, "num_local_experts": 9}),
    "num_local_experts for Qwen2": ("qwen2_moe", {"num_local_experts": 9}),
    "Qwen's keys for Mixtral": ("mixtral", {"decoder_sparse_step": 2, "mlp_only_layers": [0]}),
    "mlp_bias for Qwen3": ("qwen3", {"mlp_bias": True}),
    "mlp_bias for Granite's mixture": ("granitemoe", {"mlp_bias": True}),
    "layer_types for Mistral": ("mistral", {"layer_types": [SLIDING, SLIDING]}),
    "layer_types for Qwen3's mixture": ("qwen3_moe", {"layer_types": [FULL, SLIDING]}),
    "an old name for full attention": ("qwen2", {"layer_types": ["attention", SLIDING]}),
}

# Real models, each with the commit that its golden file was made from.
REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
}
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that tests whether a number is prime.",
    "Translate into French: “Good morning, how are you?” ☀️",
    "Summarise this. " + "The river rose through the night, and by morning the lower fields were under water. " * 18,
]
NEW_TOKENS = 48

DIVISIBLE_MIXTURE = TINY["qwen2_moe"] | DIVISIBLE_SIZES | {"num_hidden_layers": 1, "decoder_sparse_step": 1}
DIVISIBLE_MIXTURE |= {"num_experts": 8, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 52}


def chat(text, template):
    """Some templates tell the model today's date, unless there is a system message."""
    system = [{"role": "system", "content": "Be brief."}] if "strftime_now" in template else []
    return [*system, {"role": "user", "content": text}]


def golden_file(name):
    return FOLDER / f"{name.replace('/', '--')}.json"


def golden(name):
    return json.loads(golden_file(name).read_text())


def defaults_file(model_type):
    """It holds the config that transformers makes from no settings."""
    return FOLDER / "defaults" / f"{model_type}.json"


# The means of some tensors, by the ends of their names. A recurrent state decays slowly, so that a wrong one still
# shows a page later. A scale near zero would hide what it multiplies.
_MEANS = {"A_log": -3, "layer_scalar": 1, "per_expert_scale": 1, "router.scale": 4}


def random_tensors(shapes):
    def mean(key):
        return sum(value for ending, value in _MEANS.items() if key.endswith(ending))

    return {key: tiny.random_tensor(key, tuple(shape)) + mean(key) for key, shape in shapes.items()}


def tensors(name):
    """The case's weights, under the names and shapes that transformers gives them."""
    return random_tensors(golden(name)["shapes"])


def write_tiny(folder, name, config=None):
    return tiny.write_model(folder, config or TINY[name], tensors(name))
