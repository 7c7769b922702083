"""Opens an image as a caller has it, and decodes it to upright RGB. Opening reads only its header."""

import io
import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.media import arrays
from jax_engine.media.limits import MAX_IMAGE_PIXELS, MAX_SIDE
from jax_engine.media.processors.processor import Size

_PNG = b"\x89PNG\r\n\x1a\n"
# `Image.open` would apply Pillow's own limit on pixels, which belongs to the whole process. A phone's MPO file is a
# JPEG with more pictures after it.
_FORMATS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    _PNG: PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
# What people send by mistake, by a pattern of its first bytes.
_OTHER_FORMATS = {
    rb"\Z": "it is empty",
    rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)": "it is HEIC, so convert it first",
    rb".{4}ftypavi[fs]": "it is AVIF, so convert it first",
    rb".{4}ftyp": "it is a video or audio file",
    rb"II\*\0|MM\0\*": "it is TIFF, so convert it first",
    rb"BM.{4}\0{4}": "it is BMP, so convert it first",
    rb"%PDF": "it is a PDF, so send each page as an image",
    rb"\s*(<\?xml.*)?<svg": "it is SVG, so convert it first",
    rb"(?i)\s*<(!doctype )?html": "it is a web page",
    rb"iVBORw0KGg|/9j/|R0lGOD|UklGR": "it is still base64, as when it was encoded twice or its URL lacks ;base64",
}
_JPEG_SCAN = b"\xff\xda\x00"  # The marker alone would be found all through the video of a phone's motion photo.
_MAX_SCANNED_PIXELS = 32 * MAX_IMAGE_PIXELS  # A progressive JPEG is decoded once for each scan, and usually has ten.
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5


class OpenedImage(NamedTuple):
    """An image that has not been decoded."""

    size: Size  # once it is upright
    decode: Callable[[], Image.Image]  # It gives RGB, or refuses a file that is broken past its header.
    file: bytes | None = None


def _check_size(size: Size, field: str) -> None:
    if not min(size):
        raise InvalidRequestError(field, f"{field} has no pixels")
    if size.width * size.height > MAX_IMAGE_PIXELS or max(size) > MAX_SIDE:
        limits = f"{MAX_IMAGE_PIXELS} pixels, and {MAX_SIDE} on a side"
        raise InvalidRequestError(field, f"{field} has {size.width} x {size.height} pixels; the limits are {limits}")


def _broken(field: str, error: Exception) -> InvalidRequestError:
    return InvalidRequestError(field, f"{field} is a broken image: {str(error)[:200]}")


def _unknown_format(file: bytes, field: str) -> InvalidRequestError:
    known = (what for start, what in _OTHER_FORMATS.items() if re.match(start, file[:512], re.DOTALL))
    what = next(known, f"it begins {shown(file[:12])}")
    return InvalidRequestError(field, f"{field} is not a PNG, JPEG, WebP or GIF image; {what}")


def _orientation(image: Image.Image) -> int:
    """Broken metadata leaves the image as it is, as viewers do."""
    with suppress(Exception):
        # A PNG's own method would decode the pixels first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return orientation if orientation in _TURNS else 1
    return 1


def _late_exif(png: bytes) -> bytes | None:
    """Finds an eXIf chunk, which some programs write after the pixels. Its checksum tells it from pixels."""
    if (start := png.rfind(b"eXIf")) < len(_PNG) + 4:
        return None
    end = start + 4 + int.from_bytes(png[start - 4 : start])
    return png[start + 4 : end] if zlib.crc32(png[start:end]).to_bytes(4) == png[end : end + 4] else None


def _with_eight_bits(image: Image.Image, field: str) -> Image.Image:
    """Scales 16-bit, integer or floating greys, which Pillow's conversion would clip."""
    values = np.asarray(image)
    if image.mode == "I" and 255 < values.max() < 2**16 and values.min() >= 0:
        values = values.astype(np.uint16)
    grey = Image.fromarray(arrays.as_bytes(values, field))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.paste(255, mask=Image.fromarray(values == clear))
    return grey


def _on_white(image: Image.Image, field: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _with_eight_bits(image, field)
    if image.mode == "La":
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(with_alpha, mask=with_alpha)
    return white


def _decode(get_image: Callable[[], Image.Image], orientation: int, field: str) -> Image.Image:
    try:
        image = get_image()
        image.load()
        image = _on_white(image, field)
        return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
    except (InvalidRequestError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise many types.
        raise _broken(field, error) from None


def _opened(header: Image.Image, get_image: Callable[[], Image.Image], field: str) -> OpenedImage:
    size = Size(*header.size)
    _check_size(size, field)
    orientation = _orientation(header)
    upright = Size(size.height, size.width) if orientation >= _FIRST_SIDEWAYS else size
    return OpenedImage(upright, partial(_decode, get_image, orientation, field))


def _scale_clear_colour(image: Image.Image, bits: int) -> None:
    """Pillow scales a PNG's greys and colours to 8 bits, but not the one that its file calls transparent."""
    clear = image.info.get("transparency")
    if image.mode == "RGB" and bits == 16 and clear:
        image.info["transparency"] = tuple(channel >> 8 for channel in clear)
    elif image.mode == "L" and bits < 8 and clear and clear < 2**bits:
        image.info["transparency"] = clear * 255 // (2**bits - 1)


def _read_header(file: bytes, field: str) -> Image.Image:
    reader = next((reader for start, reader in _FORMATS.items() if file.startswith(start)), None)
    if reader is None or (file.startswith(b"RIFF") and file[8:12] != b"WEBP"):
        raise _unknown_format(file, field)
    is_png = file.startswith(_PNG) and file[12:16] == b"IHDR"
    if is_png:  # Opening an animated one may already fill a frame.
        _check_size(Size(int.from_bytes(file[16:20]), int.from_bytes(file[20:24])), field)
    try:
        image = reader(io.BytesIO(file))
    except Exception as error:
        raise _broken(field, error) from None
    if is_png:
        _scale_clear_colour(image, bits=file[24])
    return image


def _open_file(file: bytes, field: str) -> OpenedImage:
    """The file is opened anew to be decoded, so that its pixels are not kept for as long as the result."""
    header = _read_header(file, field)
    if header.format == "PNG" and "exif" not in header.info and (exif := _late_exif(file)):
        header.info["exif"] = exif
    opened = _opened(header, partial(_read_header, file, field), field)
    if header.format == "JPEG" and file.count(_JPEG_SCAN) * header.width * header.height > _MAX_SCANNED_PIXELS:
        raise InvalidRequestError(field, f"{field} is a JPEG with too many scans for its size")
    return opened._replace(file=file)


def open_image(source: object, field: str) -> OpenedImage:
    """Takes a file's bytes, a PIL image or an array. An animated file gives its first frame."""
    if isinstance(source, bytes):
        return _open_file(source, field)
    if isinstance(source, Image.Image):
        if getattr(source, "tile", None) and getattr(source, "fp", True) is None:
            message = f"{field} is a PIL image whose file was closed before it was read; call its load() first"
            raise InvalidRequestError(field, message)
        return _opened(source, lambda: source, field)
    if isinstance(source, os.PathLike | io.IOBase):
        raise InvalidRequestError(field, f"{field} is a path or an open file; pass its bytes or PIL.Image.open(it)")
    if not hasattr(source, "__array__"):
        raise InvalidRequestError(field, f"{field} must be a URL, a PIL image, an array or bytes, not {shown(source)}")
    array = arrays.channels_last(source, field)
    size = Size(array.shape[1], array.shape[0])
    _check_size(size, field)
    return OpenedImage(size, partial(_decode, lambda: Image.fromarray(arrays.as_bytes(array, field)), 1, field))
