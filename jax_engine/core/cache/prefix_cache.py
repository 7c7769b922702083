"""Finds a full page by the tokens that lead up to it, and by who may see them."""

import hashlib
from typing import NamedTuple


def _digest(**fields: bytes) -> bytes:
    """Each field is prefixed with its name and length, so that no two sets of fields have the same bytes."""
    return hashlib.sha256(
        b"".join(b"%s:%d:%s" % (tag.encode(), len(value), value) for tag, value in fields.items())
    ).digest()


def root_key(tenant: str, salt: str | None, adapter: bytes = b"") -> bytes:
    """The parent of a sequence's first page. Sequences share pages only if they have the same root."""
    return _digest(
        tenant=tenant.encode(errors="surrogatepass"), salt=(salt or "").encode(errors="surrogatepass"), adapter=adapter
    )


def page_key(parent: bytes, tokens: bytes, crops: bytes) -> bytes:
    return _digest(parent=parent, tokens=tokens, crops=crops)


class _Entry(NamedTuple):
    key: bytes
    tokens: bytes
    owners: set[str]  # A flush by any of them drops the page.


class PrefixCache:
    """Maps keys to pages. `PagePool` decides when a page leaves it."""

    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._entries: dict[int, _Entry] = {}
        self._owned: dict[str, set[int]] = {}  # each owner's pages; no set is empty

    def __contains__(self, page: int) -> bool:
        return page in self._entries

    @property
    def owners(self) -> list[str]:
        return list(self._owned)

    def has_key(self, key: bytes) -> bool:
        return key in self._pages

    def find(self, key: bytes, tokens: bytes) -> int | None:
        page = self._pages.get(key)
        return page if page is not None and self._entries[page].tokens == tokens else None

    def publish(self, page: int, key: bytes, tokens: bytes, owner: str) -> None:
        """Caches a page, unless it or another page with the same contents is cached already."""
        if key not in self._pages and page not in self._entries:
            self._pages[key] = page
            self._entries[page] = _Entry(key, tokens, set())
            self.add_owner(page, owner)

    def add_owner(self, page: int, owner: str) -> None:
        self._entries[page].owners.add(owner)
        self._owned.setdefault(owner, set()).add(page)

    def forget(self, page: int) -> None:
        key, _, owners = self._entries.pop(page)
        del self._pages[key]
        for owner in owners:
            self._owned[owner].remove(page)
            if not self._owned[owner]:
                del self._owned[owner]

    def pages_of(self, owner: str) -> list[int]:
        return list(self._owned.get(owner, ()))
