"""Tokens and pixels equal those of transformers' processors, which tests/oracle/write_processors.py recorded."""

import json

import numpy as np
import pytest

from jax_engine.core.checks import InvalidRequestError
from jax_engine.media.reader import ImageSource
from tests.media.reading import blank, load
from tests.oracle import processor_cases as cases

GOLDEN = json.loads(cases.GOLDEN.read_text())


@pytest.fixture(scope="module", params=cases.CASES)
def model(request, tmp_path_factory):
    case = cases.CASES[request.param]
    model = load(cases.write(tmp_path_factory.mktemp("model"), request.param), mm_processor_kwargs=case.options)
    vars(model).update(golden=GOLDEN[request.param], placeholder=case.tokens[0])
    return model


def opened(model, *images):
    return model.reader.open([ImageSource(image, "image") for image in images])


def test_an_image_of_any_size_has_transformers_tokens(model):
    for size, expected in zip(cases.SIZES, model.golden["tokens"], strict=True):
        if expected is None:
            with pytest.raises(InvalidRequestError, match="image has one side over 200 times"):
                opened(model, blank(*size))
            continue
        images = opened(model, blank(*size))
        assert cases.summary(model.encoder.encode(model.placeholder, "prompt", False, None, images)) == expected, size
        assert max(images[0].crop_tokens) <= model.crop_format.most_tokens


def test_a_text_its_ids_and_its_expanded_ids_give_the_same_prompt(model):
    images = opened(model, *(blank(*size) for size in cases.PICTURED))
    text = cases.TEXT.format(model.placeholder)
    tokens = model.encoder.encode(text, "prompt", False, None, images)
    assert cases.summary(tokens) == model.golden["text"]
    for ids in (model.tokenizer.encode_piece(text), tokens):
        assert model.encoder.encode(ids, "prompt", False, None, images) == tokens


def test_crops_have_transformers_pixels_and_scaling(model):
    pending = opened(model, *(cases.picture(*size) for size in cases.PICTURED))
    for header, image, expected in zip(pending, model.reader.load(pending), model.golden["pixels"], strict=True):
        pixels = np.stack([crop.pixels for crop in image.crops])
        assert [list(pixels.shape), cases.digest(pixels, np.uint8)] == expected
        assert header.held_bytes == pixels.nbytes
    colour, scaled = model.golden["scaled"]
    ours = np.array(colour) * model.crop_format.scales + model.crop_format.offsets
    np.testing.assert_allclose(ours, scaled, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "file", "change", "reason"),
    [
        ("smolvlm", "preprocessor_config.json", None, "no preprocessor_config.json"),
        ("smolvlm", "preprocessor_config.json", "{", "not valid JSON"),
        ("smolvlm", "preprocessor_config.json", {"size": {"height": 9, "width": 9}}, "size.longest_edge must be"),
        ("smolvlm", "preprocessor_config.json", {"do_resize": False}, "do_resize"),
        ("smolvlm", "preprocessor_config.json", {"image_std": [0, 1, 1]}, "image_std"),
        ("smolvlm", "config.json", {"image_token_id": 7}, "image token is 7"),
        ("smolvlm", "config.json", {"vision_config": {"scale": 1}, "model_type": "llava"}, "encoder of llava"),
        ("smolvlm", "config.json", {"model_type": "llama"}, "text-only model"),
        ("qwen3_5", "config.json", {"vision_config": {"patch_size": 14}}, "encoder's patch_size"),
        ("qwen3_5", "config.json", {"model_type": "gemma4"}, "has no token <.image.>"),
        ("gemma3", "preprocessor_config.json", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma4", "processor_config.json", {"image_processor": [1]}, "must be an object"),
    ],
)
def test_files_that_cannot_be_followed_leave_a_text_model_that_says_why(tmp_path, name, file, change, reason):
    path = cases.write(tmp_path, name) / file
    if change is None:
        path.unlink()
    else:
        path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change))
    model = load(tmp_path)
    assert model.crop_format is None
    with pytest.raises(InvalidRequestError, match=f"image is an image, and this model takes none, since .*{reason}"):
        opened(model, blank(8, 8))


@pytest.mark.parametrize("settings", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}])
def test_a_setting_that_turns_images_off_is_named(tmp_path, settings):
    model = load(cases.write(tmp_path, "smolvlm"), **settings)
    assert model.crop_format is None
    with pytest.raises(InvalidRequestError, match=next(iter(settings))):
        opened(model, blank(8, 8))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("smolvlm", {"mm_processor_kwargs": {"max_pixels": 9}}, "max_pixels, which idefics3 does not take"),
        ("smolvlm", {"mm_processor_kwargs": {"size": {"longest_edge": 0}}}, "in mm_processor_kwargs, size.longest"),
        ("smolvlm", {"mm_processor_kwargs": {"max_image_size": {"longest_edge": 9}}}, "encoder's own.*512"),
        ("gemma4", {"mm_processor_kwargs": {"max_soft_tokens": 100}}, "max_soft_tokens must be one of"),
        ("gemma3", {"mm_processor_kwargs": {"do_pan_and_scan": True}}, "does not support 'do_pan_and_scan'"),
        ("qwen3_5", {"mm_processor_kwargs": {"size": 4}}, "size in mm_processor_kwargs must be an object"),
        ("qwen3_5", {"limit_mm_per_prompt": {"images": 4}}, "has the key 'images'"),
        ("qwen3_5", {"limit_mm_per_prompt": {"image": {"count": -1}}}, "limit_mm_per_prompt.image must be"),
        ("qwen3_5", {"allowed_local_media_path": "absent"}, "must be a folder"),
        ("qwen3_5", {"allowed_media_domains": ["a/b"]}, "HOST"),
    ],
)
def test_a_wrong_setting_stops_the_start(tmp_path, name, settings, message):
    with pytest.raises(ValueError, match=message):
        load(cases.write(tmp_path, name), **settings)


def test_smolvlm_accepts_its_own_tile_size(tmp_path):
    options = {"max_image_size": {"longest_edge": 512}, "do_image_splitting": False}
    (image,) = opened(load(cases.write(tmp_path, "smolvlm"), mm_processor_kwargs=options), blank(8, 8))
    assert image.layout.crop_size == (512, 512)


def test_qwens_size_is_another_spelling_of_its_budget_and_may_give_one_bound(tmp_path):
    model = load(cases.write(tmp_path, "qwen3_5"), mm_processor_kwargs={"size": {"longest_edge": 1024 * 1024}})
    assert [image.crop_tokens for image in opened(model, blank(4096, 4096), blank(8, 8))] == [[1024], [64]]
