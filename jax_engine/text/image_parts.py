"""Finds the images among a conversation's parts, in each of the shapes that clients and libraries give them."""

from collections.abc import Mapping

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.media.reader import ImageSource

# The keys that may hold the image, by the part's type. vLLM also takes a part with no type, and tells it by its key.
_SOURCE_KEYS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "image_url", "path", "base64"),
}
_UNSUPPORTED = {
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    "image_embeds": "an image's embeddings",
}
_MISPLACED = {"file_id": "; uploaded files are not supported", "source": "; only /v1/messages takes a source"}
_BASE64_STARTS = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")  # of each format. A table gives a cell's bytes in base64.
_KINDS = (*_SOURCE_KEYS, *_UNSUPPORTED)


def _kind(part: Mapping[str, object]) -> str:
    return str(part.get("type") or next((kind for kind in _KINDS if kind in part), ""))


def is_image(part: object, field: str) -> bool:
    """Audio and video are refused here, by name."""
    if not isinstance(part, Mapping):
        return False
    if (kind := _kind(part)) in _UNSUPPORTED:
        raise InvalidRequestError(field, f"{field} holds {_UNSUPPORTED[kind]}, which is not supported")
    return kind in _SOURCE_KEYS


def image_source(part: Mapping[str, object], field: str) -> ImageSource:
    """Reads a part that `is_image`. A path becomes a file URL, so the rule on which files may be read applies to it."""
    keys = _SOURCE_KEYS[_kind(part)]
    key = next((key for key in keys if part.get(key) is not None), keys[0])
    value = part.get(key)
    if isinstance(value, Mapping):
        value = value.get("url")
    if value is None:
        advice = "".join(text for name, text in _MISPLACED.items() if part.get(name))
        raise InvalidRequestError(field, f"{field} must have an image or its URL in {key}{advice}")
    if isinstance(value, str):
        if value.startswith(_BASE64_STARTS) or (key == "base64" and not value.startswith("data:")):
            value = f"data:;base64,{value}"
        elif key in ("path", "image", "url") and value.startswith("/"):
            value = "file://" + value.replace("%", "%25")
        elif key == "path" and ":" not in value:
            raise InvalidRequestError(field, f"{field} must have an absolute path, not {shown(value)}")
    return ImageSource(value, field)
