"""The adapters that the golden file covers. write_adapters.py makes it with PEFT, and the tests read it."""

import json
from functools import cache

from safetensors.numpy import save_file

from tests import tiny
from tests.oracle import cases

FILE = cases.FOLDER / "adapters.json"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

# For each case, its base in cases.TINY and the arguments of PEFT's LoraConfig.
ADAPTERS = {
    "llama": ("llama", {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION + MLP}),
    "llama_queries_and_values": ("llama", {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]}),
    "llama_rslora": ("llama", {"r": 16, "lora_alpha": 6, "target_modules": "all-linear", "use_rslora": True}),
    "llama_patterns": (
        "llama",
        {
            "r": 4,
            "lora_alpha": 4,
            "target_modules": r".*\.(q|k|up|down)_proj",
            "exclude_modules": ["1.self_attn.k_proj"],
            "rank_pattern": {r"layers\.1\..*_proj": 2, "q_proj": 7, "proj": 1, "^model.layers.0.mlp.up_proj": 5},
            "alpha_pattern": {"0.mlp.down_proj": 1.5, "(q|down)_proj": 9},
        },
    ),
    "llama_last_layer": ("llama", {"r": 2, "target_modules": ["o_proj", "up_proj"], "layers_to_transform": [1]}),
    "phi3": ("phi3", {"r": 4, "target_modules": "all-linear"}),
    "gpt2": ("gpt2", {"r": 4, "target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "experts_stacked": (
        "qwen3_moe_stacked",
        {
            "r": 3,
            "target_modules": ["q_proj"],
            "target_parameters": [*STACKS, "mlp.gate.weight"],
            "rank_pattern": {"experts.down_proj": 2},
            "alpha_pattern": {"gate.weight": 2},
        },
    ),
    "experts_one_by_one": ("mixtral", {"r": 2, "lora_alpha": 3, "target_modules": ["v_proj", "w1", "w2", "w3"]}),
    "experts_up_alone": ("qwen2_moe", {"r": 2, "target_modules": ["o_proj"], "target_parameters": STACKS[:1]}),
    "gpt_oss": ("gpt_oss", {"r": 2, "target_modules": ATTENTION, "target_parameters": STACKS}),
    "deepseek_v3": ("deepseek_v3", {"r": 2, "target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", *MLP]}),
    "qwen3_next": ("qwen3_next", {"r": 2, "target_modules": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]}),
    "qwen3_5": ("qwen3_5", {"r": 2, "target_modules": "all-linear"}),
    "nemotron_h": (
        "nemotron_h",
        {"r": 2, "target_modules": ["in_proj"], "target_parameters": ["up_proj", "down_proj"]},
    ),
    "lfm2": ("lfm2", {"r": 2, "target_modules": "all-linear"}),
    "gemma3": ("gemma3", {"r": 2, "target_modules": ATTENTION + MLP}),
}


@cache
def golden(name):
    return json.loads(FILE.read_text())[name]


def random_tensors(shapes, seed=0):
    return {name: tiny.random_tensor(f"{seed} {name}", tuple(shape)) / 4 for name, shape in shapes.items()}


def write_folder(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
