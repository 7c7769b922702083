"""Who is calling. Each API key is a tenant, and a server with no keys has one."""

import hashlib
from collections.abc import Iterable

from jax_engine.serve.errors import UnauthenticatedError


def _tenant(key: str) -> str:
    """Comparing digests takes a time that tells nothing about a key, and nothing downstream holds one."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


class Keys:
    def __init__(self, keys: Iterable[str], kind: str = "API key") -> None:
        self._kind = kind
        self.tenants = frozenset(map(_tenant, keys))

    def tenant(self, authorization: str | None) -> str:
        """`authorization` is that header or metadata, if the call has it."""
        if not self.tenants:
            return ""
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or (tenant := _tenant(key.strip())) not in self.tenants:
            raise UnauthenticatedError(f"this server needs a valid {self._kind}, as `authorization: Bearer KEY`")
        return tenant
