"""Lets long host work, such as tokenising, give way to other tenants' work at points of its choosing."""

from collections.abc import Callable
from contextvars import ContextVar

# A server sets it in the threads that work for its callers.
pacer: ContextVar[Callable[[], None] | None] = ContextVar("pacer", default=None)


def pause() -> None:
    """Call it between the pieces of a long loop, holding no lock. It does nothing outside a server.

    In a server it sleeps if the tenant has used up its part of the host's time, and raises `asyncio.CancelledError` if
    the caller has left.
    """
    if pace := pacer.get():
        pace()
