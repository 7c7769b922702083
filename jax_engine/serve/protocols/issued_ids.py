"""The ids that the server gives to tool calls and to the other items of an answer.

On a server that shares cached pages only by salt, a conversation with no salt of its own gets a random one, and these
ids carry it. So the history that an agent sends back finds its own pages, and nobody else's.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable
from itertools import count

# After its prefix, an id has a salt, a part of its own and a check on both, in hexadecimal. With "call_" that makes 40
# characters, which is the most that OpenAI accepts.
_SALT_DIGITS = 22
_OWN_DIGITS = 8
_CHECK_DIGITS = 5
_ID = re.compile(f"[a-z]{{1,8}}_([0-9a-f]{{{_SALT_DIGITS}}})([0-9a-f]{{{_OWN_DIGITS}}})([0-9a-f]{{{_CHECK_DIGITS}}})")


def _digest(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:digits]


def carried_salt(ids: Iterable[object]) -> str | None:
    """The salt in the first of these ids that a jax-engine server issued.

    The check tells our ids from those that a client made up, which others could guess. It needs no secret, so an id
    works on any replica and after a restart.
    """
    for id in ids:
        parts = _ID.fullmatch(id) if isinstance(id, str) else None
        if parts and _digest(parts[1] + parts[2], _CHECK_DIGITS) == parts[3]:
            return parts[1]
    return None


class IdIssuer:
    """Issues the ids of one reply."""

    def __init__(self, salt: str | None = None, seed: str | None = None) -> None:
        """Without a `salt`, the ids carry a new one.

        With a `seed` they depend on nothing else. Others could work them out, so they fail the check and carry no salt.
        """
        self._is_seeded = seed is not None
        self._seed = seed or secrets.token_hex(16)
        self._numbers = count()
        self.salt = salt or _digest(f"salt {self._seed}", _SALT_DIGITS)

    def new(self, prefix: str) -> str:
        """`prefix` is a short word in lower case, such as "call"."""
        body = self.salt + _digest(f"{next(self._numbers)} {self._seed}", _OWN_DIGITS)
        check = _digest(body, _CHECK_DIGITS)
        if self._is_seeded:
            check = ("1" if check[0] == "0" else "0") + check[1:]
        return f"{prefix}_{body}{check}"
