"""Writes the golden files of tests/vision.py with transformers: `python -m tests.oracle.write_vision [CASE ...]`.

It needs the `oracle` extra, and uses the image processors that run on Pillow.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast, ProcessorMixin

from tests import vision
from tests.oracle.write_goldens import load, rounded, write_defaults, write_json


def load_processor(folder):
    """The processors of video and audio need other libraries, so they are left out."""
    images, settings = (
        json.loads((folder / f"{name}_config.json").read_text()) for name in ("preprocessor", "processor")
    )
    options = {}
    if images["image_processor_type"] == "Gemma4UnifiedImageProcessor":
        # It has no form on Pillow. Gemma 4's cuts the same patches, if it is told that they are not pooled.
        options = {"patch_size": images["patch_size"] * images["pooling_kernel_size"], "pooling_kernel_size": 1}
        images["image_processor_type"] = "Gemma4ImageProcessor"
        settings["processor_class"] = "Gemma4Processor"
    image_class = getattr(transformers, images["image_processor_type"].removesuffix("Fast") + "Pil")
    # SmolVLM's own processor needs num2words for video, and treats images as Idefics3's does.
    processor_class = getattr(transformers, settings.pop("processor_class").replace("SmolVLM", "Idefics3"))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    parts = dict.fromkeys(processor_class.get_attributes())
    parts |= {"image_processor": image_class.from_pretrained(folder, **options), "tokenizer": tokenizer}
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return processor_class(**parts, **settings)


def features(model, processor, pixels):
    """The features of a crop that is not resized or split."""
    unsplit = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
    inputs = processor.image_processor([[Image.fromarray(pixels)]], do_resize=False, return_tensors="pt", **unsplit)
    named = {key: inputs[key] for key in ("image_grid_thw", "image_position_ids") if key in inputs}
    return model.model.get_image_features(inputs["pixel_values"].to(model.dtype), **named).pooler_output[0].float()


def answer(model, processor, key, prompts, count):
    """A tiny model runs a whole forward pass for each token, with no cache."""
    messages = vision.chat(key, prompts=prompts)
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    images = [[Image.fromarray(pixels) for pixels in vision.images(key, prompts)]]
    inputs = dict(processor(text=[text], images=images, add_special_tokens=False, padding=False, return_tensors="pt"))
    prompt = inputs["input_ids"][0].tolist()
    if count > vision.NEW_TOKENS:  # A real encoder is too slow to run for each token.
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        logits = torch.cat(model.generate(**inputs, max_new_tokens=count, **options).logits)
    else:
        logits = torch.stack([next_logits(model, inputs, len(processor.tokenizer)) for _ in range(count)])
    best = logits.log_softmax(-1)[:, : len(processor.tokenizer)].max(-1)
    return {"tokens": prompt, "answer": best.indices.tolist(), "logprobs": rounded(best.values)}


def next_logits(model, inputs, token_count):
    """Also appends the likeliest token to the inputs. As in the engine, that is never an id which has no token."""
    logits = model(**inputs, use_cache=False).logits[0, -1]
    appended = {
        "input_ids": logits[:token_count].argmax(),
        "attention_mask": 1,
        "token_type_ids": 0,
        "mm_token_type_ids": 0,
    }
    assert appended["input_ids"] != vision.IMAGE_TOKEN, "change the prompt, since this would need another image"
    for key in appended.keys() & inputs.keys():
        inputs[key] = torch.nn.functional.pad(inputs[key], (0, 1), value=appended[key])
    return logits


def tiny_golden(name, folder):
    case = vision.CASES[name]
    (folder / "config.json").write_text(json.dumps(case.config))
    write_defaults(case.config)
    AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {key: tuple(tensor.shape) for key, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "generation_config.json").unlink()
    vision.write_model(folder, name, vision.random_tensors(shapes))
    model, coarse = (load(folder, dtype) for dtype in (torch.float32, torch.bfloat16))
    processor = load_processor(folder)
    crops = [vision.picture(rows * case.token_pixels, columns * case.token_pixels) for rows, columns in case.grids]
    exact, rough = (
        [features(each, processor, crop)[:, : vision.KEPT_FEATURES] for crop in crops] for each in (model, coarse)
    )
    return {
        "shapes": shapes,
        "features": list(map(rounded, exact)),
        "bfloat16_error": rounded((torch.cat(exact) - torch.cat(rough)).abs().mean()),
        "prompts": {key: answer(model, processor, key, vision.PROMPTS, vision.NEW_TOKENS) for key in vision.PROMPTS},
    }


def real_golden():
    folder = Path(hf_hub_download(vision.REAL, "config.json", revision=vision.REAL_REVISION)).parent
    model = load(vision.REAL, revision=vision.REAL_REVISION)
    processor = load_processor(folder)
    processor.tokenizer.chat_template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    prompts = vision.REAL_PROMPTS
    return {"prompts": {key: answer(model, processor, key, prompts, vision.REAL_NEW_TOKENS) for key in prompts}}


@torch.no_grad()
def main(names):
    for name in names or [*vision.CASES, vision.REAL]:
        with tempfile.TemporaryDirectory() as folder:
            golden = real_golden() if name == vision.REAL else tiny_golden(name, Path(folder))
        write_json(vision.golden_file(name), golden)


if __name__ == "__main__":
    main(sys.argv[1:])
