"""Writes the folders under quantized/ with the real writers, on CPU: `python -m tests.oracle.write_quantized CASE ...`.

The writers disagree on versions, so they need two environments, each with torch and the writers' own dependencies:

- llmcompressor 0.15.0, compressed-tensors 0.20.1 and transformers 5, for the cases that start `compressed_`.
- gptqmodel 4.2.5 (installed with BUILD_CUDA_EXT=0), auto-gptq 0.7.1, autoawq 0.2.9, llmcompressor 0.8.1,
  compressed-tensors 0.12.2 and transformers 4.56.2, for the rest. Later LLM Compressors cannot write weight_g_idx.

Each golden.json comes from the saved file, as the writer's own code dequantises it in float32. Tests need no writer.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.oracle import cases

FOLDER = Path(__file__).resolve().parent / "quantized"
LLAMA = tiny.LLAMA | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "head_dim": 16,
    "tie_word_embeddings": True,
}
MOE = LLAMA | {"intermediate_size": 32, "num_experts_per_tok": 2}
MIXTRAL = MOE | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4}
QWEN3_MOE = MOE | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 4,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
SAMPLES = torch.randint(256, (16, 64), generator=torch.Generator().manual_seed(0)).tolist()


def write_original(folder, config, dtype):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).to(dtype).save_pretrained(folder)
    shapes = {name: tuple(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors = {name: torch.from_numpy(tiny.random_tensor(name, shape)) for name, shape in shapes.items()}
    # A group with no negative weight has a zero point of 0, which GPTQ's version 1 cannot store as one less.
    tensors["model.layers.0.self_attn.v_proj.weight"][::5].abs_().div_(4)
    save_file(
        {name: tensor.to(dtype) for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    tiny.write_tokenizer(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def stored_modules(folder, marker):
    """The tensors of each module that has one called `marker`."""
    tensors = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(f".{marker}") for name in tensors if name.endswith(f".{marker}")]
    return {
        module: {name.rpartition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{module}.")}
        for module in modules
    }


def gptqmodel(original, saved, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(original), QuantizeConfig(device="cpu", **settings))
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in SAMPLES], backend=BACKEND.TORCH)
    model.save(str(saved))
    loaded = GPTQModel.load(str(saved), device="cpu", backend=BACKEND.TORCH).model
    weights = {}
    for name, stored in stored_modules(saved, "qweight").items():
        module = loaded.get_submodule(name)
        module.scales = stored["scales"].float()  # Loading may have rounded them to the model's type.
        weights[name] = module.dequantize_weight().T
    return ["gptqmodel"], weights


def auto_gptq(original, saved, bits, group_size):
    """Its calibration needs CUDA, so this uses only its rounding, packing and config, with groups drawn at random."""
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import Quantizer

    tensors, weights = load_file(original / "model.safetensors"), {}
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(f"{name}.weight").float()
        outputs, inputs = weight.shape
        groups, scales, zeros = (torch.randperm(inputs) // group_size).int(), [], []
        for group in groups.unique():
            quantizer = Quantizer()
            quantizer.configure(bits, perchannel=True, sym=True)
            quantizer.find_params(weight[:, groups == group], weight=True)
            weight[:, groups == group] = quantizer.quantize(weight[:, groups == group])
            scales.append(quantizer.scale)
            zeros.append(quantizer.zero)
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = weight.half()
        packed = QuantLinear(bits, group_size, inputs, outputs, bias=False)
        packed.pack(linear, torch.cat(scales, 1), torch.cat(zeros, 1), groups)
        tensors |= {f"{name}.{key}": tensor for key, tensor in packed.state_dict().items()}
        weights[name] = packed.float()(torch.eye(inputs)).T
    settings = BaseQuantizeConfig(bits=bits, group_size=group_size, desc_act=True).to_dict()
    config = json.loads((original / "config.json").read_text())
    saved.mkdir()
    (saved / "config.json").write_text(
        json.dumps(config | {"quantization_config": settings | {"quant_method": "gptq"}})
    )
    save_file(tensors, saved / "model.safetensors", {"format": "pt"})
    return ["auto-gptq"], weights


def autoawq(original, saved, group_size):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(original), device_map="cpu")
    settings = {"zero_point": True, "q_group_size": group_size, "w_bit": 4, "version": "GEMM"}
    tokenizer = AutoTokenizer.from_pretrained(original)
    # Its search for clipping needs outputs in multiples of 64.
    model.quantize(tokenizer, settings, calib_data=SAMPLES, max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(str(saved))
    return ["autoawq"], {
        name: dequantize_gemm(stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, group_size).T
        for name, stored in stored_modules(saved, "qweight").items()
    }


def llmcompressor(original, saved, groups, layout="pack-quantized"):
    from compressed_tensors.compressors import BaseCompressor
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    model = AutoModelForCausalLM.from_pretrained(original, dtype="auto")
    recipe = {
        "config_groups": {f"group_{i}": {"targets": [key], "weights": groups[key]} for i, key in enumerate(groups)},
        "ignore": ["lm_head", "re:.*[.]gate$"],
    }
    if any("actorder" in weights for weights in groups.values()):
        samples = Dataset.from_dict({"input_ids": SAMPLES, "attention_mask": [[1] * len(ids) for ids in SAMPLES]})
        oneshot(model=model, recipe=GPTQModifier(actorder="group", **recipe), dataset=samples, tie_word_embeddings=True)
    else:
        oneshot(model=model, recipe=QuantizationModifier(**recipe))
    schemes = {name: getattr(module, "quantization_scheme", None) for name, module in model.named_modules()}
    model.save_pretrained(saved, save_compressed=True, quantization_format=layout)
    compressor, weights = BaseCompressor.get_value_from_registry(layout), {}
    for name, stored in stored_modules(saved, "weight_scale").items():
        stored["weight_scale"] = stored["weight_scale"].float()
        if version("compressed-tensors") == "0.12.2":
            weights[name] = compressor().decompress_weight(stored, schemes[name].weights)
        else:
            weights[name] = compressor.decompress(stored, schemes[name])["weight"]
    return ["llmcompressor", "compressed-tensors"], weights


def integers(bits, group_size=None, **more):
    strategy = {"strategy": "group", "group_size": group_size} if group_size else {"strategy": "channel"}
    return {"type": "int", "num_bits": bits} | strategy | more


CASES = {
    "gptq_4bit_act_order": (LLAMA, torch.float16, partial(auto_gptq, bits=4, group_size=64)),
    "gptq_4bit_asymmetric_qwen3_moe": (
        QWEN3_MOE,
        torch.float16,
        # Left alone it would quantise the router, and it cannot pack a matrix of four outputs.
        partial(gptqmodel, bits=4, group_size=32, sym=False, desc_act=True, dynamic={r"-:.*\.gate$": {}}),
    ),
    "gptq_v2_mixed": (
        LLAMA,
        torch.bfloat16,
        partial(
            gptqmodel,
            bits=4,
            group_size=16,
            sym=False,
            desc_act=False,
            format="gptq_v2",
            dynamic={r"+:.*\.mlp\.": {"bits": 8, "group_size": -1}, r"-:.*\.o_proj": {}},
        ),
    ),
    "gptq_8bit": (LLAMA, torch.float16, partial(gptqmodel, bits=8, group_size=32, sym=True, desc_act=False)),
    "awq": (LLAMA, torch.float16, partial(autoawq, group_size=32)),
    "compressed_4bit_asymmetric_qwen3_moe": (
        QWEN3_MOE,
        torch.bfloat16,
        partial(llmcompressor, groups={"Linear": integers(4, 32, symmetric=False)}),
    ),
    "compressed_mixed": (
        LLAMA,
        torch.bfloat16,
        partial(
            llmcompressor,
            groups={
                "Linear": integers(4, 16),
                "re:.*self_attn": integers(8, symmetric=False),
                "re:.*down": integers(8),
            },
        ),
    ),
    "compressed_unpacked": (
        LLAMA,
        torch.float16,
        partial(llmcompressor, groups={"Linear": integers(8, 32, symmetric=False)}, layout="int-quantized"),
    ),
    "older_compressed_act_order_mixtral": (
        MIXTRAL,
        torch.bfloat16,
        partial(llmcompressor, groups={"Linear": integers(4, 32, actorder="group")}),
    ),
}


def golden(original, saved, weights):
    """The other tensors come from the saved file too, because AWQ folds its scaling into the norms."""
    stored = load_file(saved / "model.safetensors")
    tensors = {name: stored.get(name) for name in load_file(original / "model.safetensors")}
    tensors |= {f"{name}.weight": weight for name, weight in weights.items()}
    dense = original.with_name("dense")
    dense.mkdir()
    shutil.copy(original / "config.json", dense)
    tensors = {name: tensor.float().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.tensor(cases.TOKENS)
    logprobs = model(tokens[None]).logits[0].log_softmax(-1)[:-1].gather(1, tokens[1:, None])[:, 0]
    modules = {}
    for name, weight in weights.items():
        product = weight.double() @ torch.from_numpy(tiny.random_tensor("probe", (weight.shape[1],))).double()
        modules[name] = {"shape": list(weight.shape), "product": product.round(decimals=5).tolist()}
    return {"logprobs": logprobs.double().round(decimals=5).tolist(), "modules": modules}


@torch.no_grad()
def main(names):
    for name in names:
        config, dtype, write = CASES[name]
        torch.manual_seed(0)
        # The writers leave logs in the working directory.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            original, saved = Path("original"), Path("saved")
            write_original(original, config, dtype)
            packages, weights = write(original, saved)
            result = {"writers": {package: version(package) for package in packages}} | golden(original, saved, weights)
            text = json.dumps(result, separators=(",", ":"), allow_nan=False)
            (FOLDER / name).mkdir(parents=True, exist_ok=True)
            for file in ("config.json", "model.safetensors"):
                shutil.copyfile(saved / file, FOLDER / name / file)
        (FOLDER / name / "golden.json").write_text(text + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(f"name some of these cases: {', '.join(CASES)}"))
