"""The string formats that we enforce, each as a pattern. Any other format is only an annotation.

They are a little narrower than their standards where common parsers are.
"""

# There is no year 0, no 29 February outside a leap year, and no 60th second.
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
# RFC 3339 lets a duration skip no unit between its first and its last. Longer numbers could overflow a timedelta.
_COUNT = r"\d{1,6}"
_SECONDS = r"\d{1,9}S"
_HOURS = f"T({_COUNT}H({_COUNT}M({_SECONDS})?)?|{_COUNT}M({_SECONDS})?|{_SECONDS})"
_DAYS = f"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_DURATION = f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)"

# A label has no "--" after its first two characters, since that is reserved for Punycode.
_END = "[0-9A-Za-z]"
_INNER = "[0-9A-Za-z-]"
_LABEL = f"{_END}({_INNER}{{0,2}}{_END}|{_INNER}({_END}{_INNER}|-{_END}){_INNER}{{0,58}}{_END})?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[0-9A-Za-z!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_WORD}(\.{_WORD})*@({_LABEL}\.)+[A-Za-z]{{2,63}}"  # pydantic and zod demand a top-level domain.

_HEX = "[0-9A-Fa-f]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"


def _hextets(least: int, most: int) -> str:
    if not most:
        return ""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"


# It has eight groups, or at most seven around a "::".
_IPV6 = "|".join([_hextets(8, 8), *(f"{_hextets(left, left)}::{_hextets(0, 7 - left)}" for left in range(8))])

# These follow RFC 3986.
_NAME_PART = rf"[\w.~!$&'()*+,;=-]|%{_HEX}{{2}}"
_PATH_PART = f"{_NAME_PART}|[:@]"
_AUTHORITY = rf"(({_NAME_PART}|:)*@)?(({_NAME_PART})*|\[({_IPV6})\])(:\d*)?"
_PATH = f"//{_AUTHORITY}(/({_PATH_PART}|/)*)?|/?(({_PATH_PART})({_PATH_PART}|/)*)?"
_URI = rf"[A-Za-z][0-9A-Za-z+.-]*:({_PATH})(\?({_PATH_PART}|[/?])*)?(#({_PATH_PART}|[/?])*)?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_WHOLE_TEXTS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "hostname": _HOST,
    "email": f"(?=[!-?A-~]{{1,64}}@){_EMAIL}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(),
    # pydantic names these formats, and gives no pattern with them.
    **{f"uuid{version}": _uuid(version, "[89ABab]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    "base64": "([0-9A-Za-z+/]{4})*([0-9A-Za-z+/]{2}==|[0-9A-Za-z+/]{3}=)?",
}
PATTERNS = {name: f"^({regex})$" for name, regex in _WHOLE_TEXTS.items()}
MAX_LENGTHS = {"hostname": 253, "email": 254}
