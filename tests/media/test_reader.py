"""The limits on a whole prompt's images, and the cache of their crops."""

import pytest

from jax_engine.core.checks import InvalidRequestError, PromptTooLongError
from jax_engine.media import reader
from jax_engine.media.reader import ImageSource
from tests.media.reading import blank, data_url, load, saved
from tests.oracle import processor_cases as cases

PIXELS = cases.picture(64, 64)
FILE = saved(PIXELS)
SMALL = {"mm_processor_kwargs": {"min_pixels": 1024}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cases.write(tmp_path_factory.mktemp("model"), "qwen3_5")


def opened(model, *images):
    return model.reader.open([ImageSource(image, f"images[{index}]") for index, image in enumerate(images)])


def loaded(model, image, **owner):
    return model.reader.load(opened(model, image), **owner)[0]


def test_a_digest_follows_the_pixels_and_their_shape_and_not_the_file(folder):
    model = load(folder, **SMALL)
    same = [FILE, bytearray(FILE), data_url(FILE), saved(PIXELS, "WEBP", lossless=True), PIXELS]
    changed = PIXELS.copy()
    changed[-1, -1, -1] ^= 1
    digests = [loaded(model, image).crops[0].digest for image in [*same, changed, PIXELS.reshape(32, 128, 3)]]
    assert len(set(digests[: len(same)])) == 1
    assert len(set(digests)) == 3


def test_the_count_the_bytes_and_the_pixels_of_a_prompt_are_bounded(folder, monkeypatch):
    model = load(folder, limit_mm_per_prompt={"image": {"count": 6, "width": 512}})
    with pytest.raises(InvalidRequestError, match=r"images\[6\] is one image too many"):
        opened(model, *[b"never read"] * 7)
    with pytest.raises(InvalidRequestError, match=r"images\[5\] takes the prompt's images past their limits"):
        opened(model, *[blank(14_000, 14_000)] * 6)
    monkeypatch.setattr(reader, "MAX_REQUEST_BYTES", 2 * len(FILE))
    with pytest.raises(InvalidRequestError, match=r"images\[2\] takes the prompt's images past their limits"):
        opened(model, FILE, data_url(FILE), FILE)
    monkeypatch.setattr(reader, "MAX_IMAGE_BYTES", len(FILE) - 1)
    with pytest.raises(InvalidRequestError, match=r"images\[0\] is larger than the limit"):
        opened(model, FILE)


def test_a_prompt_that_cannot_fit_is_refused_from_the_headers(folder):
    model = load(folder, context=100)
    images = opened(model, *[FILE[:100]] * 2)  # Decoding either would fail.
    for prompt in ("<|image_pad|>" * 2, [model.reader.token_id] * 2):
        with pytest.raises(PromptTooLongError, match="there are 128 in prompt"):
            model.encoder.encode(prompt, "prompt", False, None, images)


def test_a_file_is_read_only_in_the_allowed_folder(folder, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    url = (tmp_path / "a.png").as_uri()
    with pytest.raises(InvalidRequestError, match="allowed-local-media-path"):
        opened(load(folder), url)
    assert opened(load(folder, allowed_local_media_path=tmp_path), url)[0].size == (64, 64)


@pytest.mark.parametrize("image", [FILE, PIXELS], ids=["file", "array"])
@pytest.mark.parametrize(
    ("scope", "first", "second", "is_shared"),
    [
        ("key", {}, {}, True),
        ("key", {"tenant": "a"}, {"tenant": "b"}, False),
        ("key", {"salt": "a"}, {"salt": "b"}, False),
        ("salt", {}, {}, False),
        ("salt", {"salt": "a"}, {"salt": "a"}, True),
        ("off", {}, {}, False),
    ],
)
def test_crops_are_shared_only_where_pages_would_be(folder, image, scope, first, second, is_shared):
    model = load(folder, scope=scope, **SMALL)
    assert (loaded(model, image, **first) is loaded(model, image, **second)) == is_shared
