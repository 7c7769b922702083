"""Text from a model or a server, made safe to show."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_SHOWN = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"} | {ord("\r"): ""}


def printable(text: str) -> str:
    """An escape sequence could overwrite what is on the screen, or set the clipboard."""
    return text.translate(_SHOWN)


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
