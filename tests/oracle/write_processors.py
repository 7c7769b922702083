"""Records what transformers' processors on Pillow make of each case: `python -m tests.oracle.write_processors`."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import transformers
from PIL import Image
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from tests.oracle import processor_cases as cases

COLOUR = (10, 128, 250)


def load(folder, case):
    """The processors of video and audio need other libraries, so they are left out."""
    image_class = getattr(transformers, case.image_processor["image_processor_type"].removesuffix("Fast") + "Pil")
    settings = dict(case.processor)
    processor_class = getattr(transformers, settings.pop("processor_class"))
    parts = dict.fromkeys(processor_class.get_attributes())
    parts["image_processor"] = image_class.from_pretrained(folder, **case.options)
    parts["tokenizer"] = PreTrainedTokenizerFast.from_pretrained(folder)
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return processor_class(**parts, **settings)


def crops(processor, image, **options):
    """Each crop as [height, width, 3], put together again from its patches."""
    images = processor.image_processor
    inputs = images([[image]], return_tensors="np", **options)
    values = inputs["pixel_values"]
    if "image_grid_thw" in inputs:
        patch = images.patch_size
        _, rows, columns = inputs["image_grid_thw"][0]
        blocks = values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)[:, :, :, :, :, 0]
        return [blocks.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)]
    if "image_position_ids" in inputs:
        patch = images.patch_size
        columns, rows = inputs["image_position_ids"][0].max(axis=0) + 1
        patches = values[0, : rows * columns].reshape(rows, columns, patch, patch, 3)
        return [patches.transpose(0, 2, 1, 3, 4).reshape(rows * patch, columns * patch, 3)]
    return list(values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1))


def tokens(processor, text, sizes):
    images = [[Image.new("RGB", size) for size in sizes]]
    unscaled = {"do_rescale": False, "do_normalize": False}
    try:
        inputs = processor(text=[text], images=images, add_special_tokens=False, padding=False, **unscaled)
    except ValueError as error:
        assert "aspect ratio" in str(error), error
        return None
    return cases.summary(inputs["input_ids"][0])


def observe(folder, name):
    case = cases.CASES[name]
    processor = load(cases.write(folder, name), case)
    pictures = [Image.fromarray(cases.picture(*size)) for size in cases.PICTURED]
    unscaled = [crops(processor, picture, do_rescale=False, do_normalize=False) for picture in pictures]
    return {
        "tokens": [tokens(processor, case.tokens[0], [size]) for size in cases.SIZES],
        "text": tokens(processor, cases.TEXT.format(case.tokens[0]), cases.PICTURED),
        "pixels": [[list(np.shape(each)), cases.digest(each, np.uint8)] for each in unscaled],
        "scaled": [COLOUR, crops(processor, Image.new("RGB", (64, 64), COLOUR))[0][0, 0].tolist()],
    }


def main():
    lines = []
    for name in cases.CASES:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f"{json.dumps(name)}:{json.dumps(observe(Path(folder), name), separators=(',', ':'))}")
    cases.GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
