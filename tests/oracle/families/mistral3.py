"""Mistral 3, around each of its two decoders."""

from tests.oracle.configs import family, wrapped

ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 64.0, "original_max_position_embeddings": 16}
ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
TOWER = {"model_type": "pixtral", "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}
TOWER |= {"num_attention_heads": 2, "head_dim": 4, "patch_size": 2, "image_size": 8}

MISTRAL = family("mistral", "MistralForCausalLM", sliding_window=None)
MINISTRAL = family("ministral3", "Ministral3ForCausalLM", rope_parameters=ROPE, tie_word_embeddings=True)
CLASS = "Mistral3ForConditionalGeneration"

TINY = {
    "mistral3": wrapped("mistral3", CLASS, MISTRAL, vision_config=TOWER, tie_word_embeddings=False),
    "ministral3": wrapped("mistral3", CLASS, MINISTRAL, vision_config=TOWER),
}
THOROUGH = []
