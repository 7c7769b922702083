"""Each form of an image decodes to the pixels that a viewer would show on white."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from jax_engine.core.checks import InvalidRequestError
from jax_engine.media.decoding import open_image
from tests.media.reading import saved
from tests.oracle.processor_cases import picture

PIXELS = picture(7, 5)
GREY = PIXELS[..., 0]
ALPHA = picture(5, 7)[..., 1].T


def decoded(source):
    opened = open_image(source, "image")
    image = opened.decode()
    assert (image.mode, image.size) == ("RGB", opened.size)
    return np.asarray(image).astype(int)


def coloured(grey):
    return np.stack([grey] * 3, axis=-1)


def on_white(pixels, alpha):
    return np.rint(pixels * (alpha[..., None] / 255) + (255 - alpha[..., None]))


def chunk(kind, data):
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def png(width, height, bits=8, colour_type=0, row=b"", before=b"", after=b""):
    """Written without Pillow, which cannot write every kind."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + before
        + chunk(b"IDAT", zlib.compress(b"\0" + row))
        + after
        + chunk(b"IEND", b"")
    )


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def palette_image():
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette([255, 0, 0, 0, 0, 0, 0, 0, 200])
    return image


OTHER = Image.fromarray(255 - PIXELS)
ANIMATED = {"save_all": True, "append_images": [OTHER]}
RED, WHITE, BLUE = [255, 0, 0], [255] * 3, [0, 0, 200]
EXACT = {
    "png": (saved(PIXELS), PIXELS),
    "webp": (saved(PIXELS, "WEBP", lossless=True), PIXELS),
    "animated png": (saved(PIXELS, **ANIMATED), PIXELS),
    "animated webp": (saved(PIXELS, "WEBP", lossless=True, **ANIMATED), PIXELS),
    "animated gif": (saved(GREY, "GIF", **ANIMATED), coloured(GREY)),
    "grey": (saved(GREY), coloured(GREY)),
    "one bit": (saved(GREY > 99), coloured(255 * (GREY > 99))),
    "16 bits": (saved(GREY.astype(np.uint16) * 257), coloured(GREY)),
    "dark 16 bits": (saved(np.array([[0, 200]], np.uint16)), [[[0] * 3, [1] * 3]]),
    "16-bit colour": (png(1, 1, 16, 2, b"\x10\x10\x80\x80\xff\xff"), [[[16, 128, 255]]]),
    "alpha": (saved(np.dstack([PIXELS, ALPHA])), on_white(PIXELS, ALPHA)),
    "webp alpha": (saved(np.dstack([PIXELS, ALPHA]), "WEBP", lossless=True), on_white(PIXELS, ALPHA)),
    "grey alpha": (saved(np.dstack([GREY, ALPHA])), on_white(coloured(GREY), ALPHA)),
    "palette alpha": (saved(palette_image(), transparency=bytes([255, 51, 255])), [[RED, [204] * 3, BLUE]]),
    "clear index": (saved(palette_image(), "GIF", transparency=1), [[RED, WHITE, BLUE]]),
    "clear colour": (saved(palette_image().convert("RGB"), transparency=(0, 0, 0)), [[RED, WHITE, BLUE]]),
    "clear grey": (png(2, 1, 8, 0, b"\x05\x06", chunk(b"tRNS", b"\0\x05")), [[WHITE, [6] * 3]]),
    "clear 2-bit grey": (png(2, 1, 2, 0, b"\x60", chunk(b"tRNS", b"\0\x01")), [[WHITE, [170] * 3]]),
    "clear 16-bit grey": (png(2, 1, 16, 0, b"\5\5\5\6", chunk(b"tRNS", b"\5\5")), [[WHITE, [5] * 3]]),
    "clear 16-bit colour": (png(1, 1, 16, 2, b"\1\2\3\4\5\6", chunk(b"tRNS", b"\1\2\3\4\5\6")), [[WHITE]]),
    "late exif": (
        png(2, 1, row=b"\5\6", after=chunk(b"eXIf", exif(6).tobytes()[6:])),
        coloured(np.array([[5], [6]])),
    ),
    "broken exif": (saved(PIXELS, exif=b"Exif\0\0nonsense"), PIXELS),
    "pil": (Image.fromarray(PIXELS), PIXELS),
    "pil of integers": (Image.fromarray(GREY.astype(np.int32) * 257), coloured(GREY)),
    "pil of floats": (Image.fromarray(GREY / np.float32(255)), coloured(GREY)),
    "array": (PIXELS, PIXELS),
    "channels first": (PIXELS.transpose(2, 0, 1), PIXELS),
    "one channel": (GREY[None], coloured(GREY)),
    "array with alpha": (np.dstack([PIXELS, ALPHA]), on_white(PIXELS, ALPHA)),
    "floats to 1": (PIXELS / 255, PIXELS),
    "floats to 255": (PIXELS.astype(np.float16), PIXELS),
    "integers": (PIXELS.astype(np.int64), PIXELS),
    "16-bit array": (PIXELS.astype(np.uint16) * 257, PIXELS),
    "tensor": (type("Tensor", (), {"__array__": lambda *_, **__: PIXELS.transpose(2, 0, 1) / 255})(), PIXELS),
}


@pytest.mark.parametrize(("source", "expected"), EXACT.values(), ids=EXACT)
def test_a_lossless_image_gives_its_pixels(source, expected):
    np.testing.assert_array_equal(decoded(source), expected)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [("RGB", "JPEG", {}), ("RGB", "JPEG", {"progressive": True}), ("CMYK", "JPEG", {}), ("RGB", "MPO", ANIMATED)],
)
def test_a_photograph_keeps_its_colour(mode, format, options):
    image = Image.new("RGB", (7, 5), (200, 90, 20)).convert(mode)
    assert abs(decoded(saved(image, format, **options)) - (200, 90, 20)).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_an_image_upright(tmp_path, format, orientation):
    (tmp_path / "image").write_bytes(file := saved(PIXELS, format, exif=exif(orientation)))
    with Image.open(tmp_path / "image") as image:
        np.testing.assert_array_equal(decoded(image), ImageOps.exif_transpose(image))
        np.testing.assert_array_equal(decoded(file), ImageOps.exif_transpose(image))


def jpeg_of_size(width, height, scans=0):
    file = saved(PIXELS, "JPEG").replace(struct.pack(">BHH", 8, 5, 7), struct.pack(">BHH", 8, height, width))
    return file + b"\xff\xda\x00\x08" * scans


REFUSED = {
    "empty": (b"", "not a PNG, JPEG, WebP or GIF image; it is empty"),
    "heic": (b"\0\0\0\x18ftypheic", "it is HEIC"),
    "bmp": (saved(PIXELS, "BMP"), "it is BMP"),
    "pdf": (saved(PIXELS, "PDF"), "it is a PDF"),
    "svg": (b'<?xml version="1.0"?>\n<svg>', "it is SVG"),
    "web page": (b"<!DOCTYPE html>", "it is a web page"),
    "base64": (b"iVBORw0KGgoAAAAN", "it is still base64"),
    "open file": (io.BytesIO(), "pass its bytes"),
    "tiff": (saved(PIXELS, "TIFF"), "it is TIFF"),
    "sound": (b"RIFF\0\0\0\0WAVEfmt ", "not a PNG, JPEG, WebP or GIF"),
    "cut header": (saved(PIXELS, "JPEG")[:40], "broken image"),
    "many pixels": (png(20_000, 20_000), "20000 x 20000 pixels; the limits"),
    "large jpeg": (jpeg_of_size(30_000, 7_000), "30000 x 7000 pixels; the limits"),
    "long side": (png(1, 70_000), "65535 on a side"),
    "many scans": (jpeg_of_size(10_000, 10_000, scans=100), "too many scans"),
    "no pixels": (np.zeros((0, 9, 3)), "has no pixels"),
    "five channels": (np.zeros((9, 9, 5)), r"must have the shape .* not \[9, 9, 5\]"),
    "a number": (7, "must be a URL, a PIL image, an array or bytes"),
}


@pytest.mark.parametrize(("source", "message"), REFUSED.values(), ids=REFUSED)
def test_what_the_header_shows_is_refused_without_decoding(monkeypatch, source, message):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        open_image(source, "the_field")
    assert refusal.value.field == "the_field"


def test_a_pil_image_outlives_its_file_only_if_it_was_read(tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(saved(PIXELS, "PNG"))
    with Image.open(path) as unread, Image.open(path) as read:
        read.load()
    assert np.array_equal(decoded(read), PIXELS)
    with pytest.raises(InvalidRequestError, match="closed before it was read"):
        decoded(unread)


def test_a_phones_largest_photograph_is_opened_without_decoding(monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert open_image(jpeg_of_size(16_320, 12_240, scans=10), "image").size == (16_320, 12_240)


def test_the_video_after_a_motion_photo_does_not_count_as_scans():
    video = np.random.default_rng(0).bytes(12 * 2**20)
    assert open_image(jpeg_of_size(8160, 6120) + video, "image").size == (8160, 6120)


@pytest.mark.parametrize("array", [PIXELS / 127 - 1, PIXELS * 2.0, PIXELS * np.nan, PIXELS * 1j, PIXELS.astype(str)])
def test_values_that_are_not_pixels_are_refused(array):
    with pytest.raises(InvalidRequestError, match="image must hold"):
        decoded(array)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_refused_or_decoded_at_its_stated_size(format):
    file = saved(picture(40, 30), format, exif=exif(6))
    with pytest.raises(InvalidRequestError, match="broken image"):
        decoded(file[: len(file) * 3 // 4])
    chance = random.Random(0)
    for _ in range(150):
        damaged = bytearray(file)
        damaged[chance.randrange(min(len(file), 700))] = chance.randrange(256)
        try:
            if max(open_image(bytes(damaged), "image").size) < 1000:
                decoded(bytes(damaged))
        except InvalidRequestError as error:
            assert error.field == "image"
