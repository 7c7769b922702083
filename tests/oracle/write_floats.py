"""Writes the FP8 and FP4 folders under quantized/floats/, on CPU: `python -m tests.oracle.write_floats CASE ...`.

It needs torch, transformers 5, accelerate, compressed-tensors 0.21 and nvidia-modelopt. Each golden.json comes from the
saved file, as its format's own tool dequantises it in float32. Tests need none of these.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config

from tests import tiny
from tests.oracle import cases
from tests.oracle.write_quantized import FOLDER, LLAMA, QWEN3_MOE, SAMPLES, stored_modules

SIZES = {key: LLAMA[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")}
PHI3 = LLAMA | {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "pad_token_id": 0}
GPT_OSS = cases.TINY["gpt_oss"] | SIZES | {"intermediate_size": 32, "head_dim": 16, "num_key_value_heads": 2}
GPT_OSS |= {"layer_types": ["full_attention"], "num_local_experts": 4, "num_experts_per_tok": 2}


def write_original(folder, config):
    """Each tensor has a size of its own, so a scale that reaches the wrong matrix shows."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).to(torch.bfloat16).save_pretrained(folder)
    tensors = {
        name: torch.from_numpy(tiny.random_tensor(name, tuple(tensor.shape))) * (0.5 + torch.rand(()))
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file({name: t.bfloat16() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def write_tensors(original, saved, tensors, quantization_config):
    saved.mkdir()
    config = json.loads((original / "config.json").read_text()) | {"quantization_config": quantization_config}
    (saved / "config.json").write_text(json.dumps(config, indent=2))
    save_file({name: t.contiguous() for name, t in tensors.items()}, saved / "model.safetensors", {"format": "pt"})


def transformers_fp8(original, saved, block):
    """Its quantiser needs a GPU to load a model, so its two operations are called on the tensors."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    tensors = load_file(original / "model.safetensors")
    names = [name for name in tensors if name.endswith("_proj.weight")]
    tensors |= Fp8Quantize(quantizer).convert({name: tensors[name] for name in names})
    write_tensors(original, saved, tensors, quantizer.quantization_config.to_dict())
    modules = stored_modules(saved, "weight_scale_inv").items()
    return ["transformers"], {name: Fp8Dequantize(quantizer).convert(stored)["weight"] for name, stored in modules}


def calibrate(module):
    """Sets the scales as LLM Compressor's min-max observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = module.quantization_scheme.weights
    weight = module.weight.data
    rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    height, width = arguments.block_structure or (len(weight) // rows, weight.shape[1] // columns)
    blocks = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    blocks = blocks.reshape(rows, height, columns, width)
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    global_scale = getattr(module, "weight_global_scale", None)
    scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    module.weight_scale.data = scales.reshape(module.weight_scale.shape).to(module.weight_scale.dtype)
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).data.fill_(1)


def compressed_tensors(original, saved, presets):
    """`presets` maps each target to one of the library's named schemes."""
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    model = AutoModelForCausalLM.from_pretrained(original, dtype="auto")
    groups = {f"group_{i}": preset_name_to_scheme(presets[target], [target]) for i, target in enumerate(presets)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    for module in modules.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(saved)
    compressor.update_config(saved)
    weights = {}
    for name, stored in stored_modules(saved, "weight_scale").items():
        scheme = modules[name].quantization_scheme
        if "weight_global_scale" in stored:  # Its compressor would round NVFP4's values to bfloat16.
            weights[name] = nvfp4_in_float32(stored, scheme)
            continue
        if stored["weight_scale"].is_floating_point():
            stored["weight_scale"] = stored["weight_scale"].float()
        weights[name] = BaseCompressor.get_value_from_registry(scheme.format).decompress(stored, scheme)["weight"]
    return ["compressed-tensors"], weights


def nvfp4_in_float32(stored, scheme):
    from compressed_tensors.compressors.nvfp4.base import dequantize, unpack_fp4_from_uint8

    rows, columns = stored["weight_packed"].shape
    codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * columns, torch.float32)
    return dequantize(
        codes, stored["weight_scale"].float(), args=scheme.weights, global_scale=stored["weight_global_scale"]
    )


def gpt_oss_mxfp4(original, saved):
    """transformers can decode MXFP4 on a CPU, but not make it. So the codes and the exponents are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(original / "model.safetensors")
    weights = {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    write_tensors(original, saved, tensors, {"quant_method": "mxfp4"})
    return ["transformers"], weights


def modelopt(original, saved, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(original, dtype="auto")
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(torch.tensor(SAMPLES[:2])))
    export_hf_checkpoint(model, export_dir=saved)
    weights = {}
    for name, stored in stored_modules(saved, "weight_scale").items():
        codes = stored["weight"]
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
            scales = {"scale": stored["weight_scale"], "double_scale": stored["weight_scale_2"]}
            weights[name] = packed.dequantize(torch.float32, block_sizes={-1: 16}, **scales)
        else:
            weights[name] = from_quantized_weight(codes, stored["weight_scale"], "fp8", torch.float32)
    return ["nvidia-modelopt"], weights


EACH_KIND = {
    "re:.*qkv_proj": "FP8",
    "re:.*o_proj": "FP8_DYNAMIC",
    "re:.*up_proj": "FP8_BLOCK",
    "re:.*down_proj": "MXFP4A16",
}
CASES = {
    "fp8_block_qwen3_moe": (QWEN3_MOE, partial(transformers_fp8, block=(16, 32))),
    "compressed_mixed_phi3": (PHI3, partial(compressed_tensors, presets=EACH_KIND)),
    "compressed_nvfp4": (LLAMA | {"intermediate_size": 80}, partial(compressed_tensors, presets={"Linear": "NVFP4"})),
    "mxfp4_gpt_oss": (GPT_OSS, gpt_oss_mxfp4),
    "modelopt_fp8": (LLAMA, partial(modelopt, recipe="FP8_DEFAULT_CFG")),
    "modelopt_nvfp4": (LLAMA, partial(modelopt, recipe="NVFP4_DEFAULT_CFG")),
}


def dequantized_model(original, weights):
    """The original model in float32, with these weights, each [..., outputs, inputs], in place of its own."""
    tensors = load_file(original / "model.safetensors")
    for name, weight in weights.items():
        tensors |= {name: weight.mT} if name in tensors else {f"{name}.weight": weight}
    with tempfile.TemporaryDirectory() as dense:
        shutil.copy(original / "config.json", dense)
        tensors = {name: tensor.float().contiguous() for name, tensor in tensors.items()}
        save_file(tensors, Path(dense, "model.safetensors"), {"format": "pt"})
        return AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32, attn_implementation="eager")


def golden(original, weights):
    tokens = torch.tensor(cases.TOKENS)
    logits = dequantized_model(original, weights)(tokens[None]).logits[0]
    logprobs = logits.log_softmax(-1)[:-1].gather(1, tokens[1:, None])[:, 0]
    modules = {}
    for name, weight in weights.items():
        product = weight.double() @ torch.from_numpy(tiny.random_tensor("probe", (weight.shape[-1],))).double()
        modules[name] = {"shape": list(weight.shape), "product": product.round(decimals=5).tolist()}
    return {"logprobs": logprobs.double().round(decimals=5).tolist(), "modules": modules}


@torch.no_grad()
def main(names):
    for name in names:
        config, write = CASES[name]
        torch.manual_seed(0)
        target = FOLDER / "floats" / name
        with tempfile.TemporaryDirectory() as scratch:
            original = Path(scratch, "original")
            saved = Path(scratch, "saved")
            write_original(original, config)
            packages, weights = write(original, saved)
            result = {"writers": {package: version(package) for package in packages}} | golden(original, weights)
            shutil.copytree(saved, target, ignore=shutil.ignore_patterns("generation_config.json"), dirs_exist_ok=True)
        (target / "golden.json").write_text(json.dumps(result, separators=(",", ":"), allow_nan=False) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(f"name some of these cases: {', '.join(CASES)}"))
