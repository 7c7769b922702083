"""Authentication. Each API key is a tenant, and a server with no keys has a single tenant."""

import hashlib
from collections.abc import Iterable

from jax_engine.serve.errors import UnauthenticatedError


def _tenant(key: str) -> str:
    """A tenant is its key's digest, so a comparison's timing reveals nothing and no other code holds a key."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


class ApiKeys:
    """The accepted keys. `kind` is what an error calls them."""

    def __init__(self, keys: Iterable[str], kind: str = "API key") -> None:
        self._kind = kind
        self.tenants = frozenset(map(_tenant, keys))

    def tenant(self, authorization: str | None) -> str:
        """The tenant of a call with this `authorization` header or metadata. It raises if the key is not accepted."""
        if not self.tenants:
            return ""
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or (tenant := _tenant(key.strip())) not in self.tenants:
            raise UnauthenticatedError(f"this server needs a valid {self._kind}, as `authorization: Bearer KEY`")
        return tenant
