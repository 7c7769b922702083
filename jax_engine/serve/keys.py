"""Authentication. Each API key is a tenant, and a server with no keys has a single tenant."""

import hashlib
from collections.abc import Iterable

from jax_engine.serve.errors import ForbiddenError, UnauthenticatedError


def _tenant(key: str) -> str:
    """A tenant is its key's digest, so a comparison's timing reveals nothing and no other code holds a key."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


class ApiKeys:
    """The accepted keys. `kind` is what an error calls them."""

    def __init__(self, keys: Iterable[str], kind: str = "API key") -> None:
        self._kind = kind
        self.tenants = frozenset(map(_tenant, keys))

    def tenant(self, authorization: str | None, api_key: str | None = None) -> str:
        """The tenant of a call with these `authorization` and `x-api-key` headers. It raises if neither is accepted.

        Anthropic's clients may send both, and one of them may be left over from another service.
        """
        if not self.tenants:
            return ""
        scheme, _, token = (authorization or "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else None, api_key):
            if key is not None and (tenant := _tenant(key.strip())) in self.tenants:
                return tenant
        raise UnauthenticatedError(f"this server needs a valid {self._kind}, as `authorization: Bearer KEY`")


class AdminKeys(ApiKeys):
    """The admin key. Where a server with no API key lets everyone in, one with no admin key lets nobody in."""

    def __init__(self, key: str | None) -> None:
        super().__init__([key] if key else [], "admin key")

    def tenant(self, authorization: str | None, api_key: str | None = None) -> str:
        if not self.tenants:
            raise ForbiddenError("this server takes no admin calls; start it with --admin-key KEY")
        return super().tenant(authorization, api_key)
