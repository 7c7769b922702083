"""The image encoder's features against transformers', and the promises that its runner keeps."""

from pathlib import Path

import numpy as np
import pytest

from jax_engine.core.config import EngineConfig
from jax_engine.core.images import Crop, CropFormat
from jax_engine.runner import image_encoder
from jax_engine.runner.start import start_runners
from jax_engine.weights.folder import ModelFolder
from tests import tiny, vision
from tests.compilation import no_compilation
from tests.kernels.cards import GPUS

pytestmark = pytest.mark.usefixtures("quick_compilation")
TOWERS = ["idefics3", "qwen3_5", "gemma3", "gemma4", "gemma4_causal", "gemma4_unified"]


def start(folder, name, weights=None, **settings):
    case = vision.CASES[name]
    is_normalized = case.image_processor["do_normalize"]
    mean, std = np.array((vision.MEAN, vision.STD) if is_normalized else ((0, 0, 0), (1, 1, 1)))
    crop_format = CropFormat(vision.IMAGE_TOKEN, case.most_tokens, tuple(1 / 255 / std), tuple(-mean / std))
    config = EngineConfig(str(folder), **{"dtype": "float32", "kernel_backend": "cpu", "max_model_len": 256} | settings)
    sources = [(config, ModelFolder.of_model(config))]
    (runner,), _ = start_runners(sources, range(tiny.TOKENS), weights=weights, crop_format=crop_format)
    return runner


def crops(name):
    side = vision.CASES[name].token_pixels
    grids = vision.CASES[name].grids
    return [Crop(b"", rows, columns, vision.picture(rows * side, columns * side)) for rows, columns in grids]


def encode_in_turns(runner, crops):
    """Each crop's features, and the costs of all the slices."""
    running = dict(enumerate(map(runner.encode, crops)))
    features = [None] * len(crops)
    costs = []
    while running:
        for index in list(running):
            try:
                costs.append(next(running[index]))
            except StopIteration as end:
                features[index] = end.value
                del running[index]
    return features, costs


def errors(runner, name):
    features, _ = encode_in_turns(runner, crops(name))
    assert [each.shape for each in features] == [
        (crop.tokens, runner.programs.limits.images.width) for crop in crops(name)
    ]
    return np.abs(np.concatenate(features)[:, : vision.KEPT_FEATURES] - np.concatenate(vision.golden(name)["features"]))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(image_encoder, "_CPU_BLOCK", 50)


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.usefixtures("small_blocks")
def test_features_equal_transformers(tmp_path, name):
    assert errors(start(vision.write_model(tmp_path, name), name), name).max() < 2e-4


def test_a_small_crops_features_keep_no_padding_alive(tmp_path):
    runner = start(vision.write_model(tmp_path, "qwen3_5"), "qwen3_5")
    (features,), _ = encode_in_turns(runner, crops("qwen3_5")[:1])
    assert features.base is None  # The cache counts only their own bytes.


def test_features_equal_transformers_on_xla_and_two_devices(tmp_path):
    runner = start(vision.write_model(tmp_path, "qwen3_5"), "qwen3_5", kernel_backend="xla", tensor_parallel_size=2)
    assert errors(runner, "qwen3_5").max() < 2e-4


def test_the_first_saved_checkpoint_with_an_encoder_still_gives_its_features():
    folder = Path(vision.__file__).with_name("checkpoints") / "version-3" / "images"
    assert errors(start(folder, "idefics3"), "idefics3").max() < 2e-4


def test_bfloat16_errs_no_more_than_transformers_own_and_quantisation_leaves_it_so(tmp_path):
    runner = start(vision.write_model(tmp_path, "idefics3"), "idefics3", dtype="bfloat16", quantization="int4")
    assert errors(runner, "idefics3").mean() <= vision.golden("idefics3")["bfloat16_error"]


@pytest.mark.skipif(not GPUS, reason="this JAX is too old for the GPU kernels")
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_causal"])
def test_the_gpu_kernels_err_about_as_transformers_does_in_bfloat16(tmp_path, monkeypatch, name):
    monkeypatch.setattr("jax_engine.runner.start.choose_backend", lambda *_: next(iter(GPUS.values())))
    runner = start(vision.write_model(tmp_path, name), name, dtype="bfloat16")
    assert errors(runner, name).mean() <= 1.5 * vision.golden(name)["bfloat16_error"]


@pytest.mark.usefixtures("small_blocks")
def test_after_warm_up_no_size_compiles_and_other_crops_change_no_bit(tmp_path):
    runner = start(vision.write_model(tmp_path, "qwen3_5"), "qwen3_5")
    runner.image_encoder.warm_up()
    with no_compilation():
        together, costs = encode_in_turns(runner, crops("qwen3_5"))
    assert len(runner.image_encoder.executables) == 6
    assert max(costs) < 2 * image_encoder._CPU_SLICE
    for crop, features in zip(crops("qwen3_5"), together, strict=True):
        np.testing.assert_array_equal(encode_in_turns(runner, [crop])[0][0], features)
