"""Makes text from a model or a server safe to show in a terminal."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_SHOWN = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"} | {ord("\r"): ""}


def printable(text: str) -> str:
    """Shows control characters as text, since an escape sequence could overwrite the screen or set the clipboard."""
    return text.translate(_SHOWN)


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
