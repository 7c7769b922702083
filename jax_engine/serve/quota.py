"""Per-tenant accounting of what calls hold: places in the queue, memory and connections."""

import time
from collections import Counter

from jax_engine.serve.errors import QueueFullError

_SMALL_BYTES = 2**18


class Quota:
    """A limit that the tenants share.

    A tenant is refused only when the total is at the limit and it holds at least an even share. So one tenant may use
    the whole limit, and each of the others can still add its share on top.
    """

    def __init__(self, limit: int, tenants: int, message: str) -> None:
        self.limit = limit
        self.total = 0
        self._tenants = max(tenants, 1)
        self._message = message
        self._used: Counter[str] = Counter()

    def check(self, tenant: str, slack: float = 1, excluded: int = 0) -> None:
        """Raises if the tenant may add no more. `slack` multiplies the limit.

        `excluded` is what the calling request already holds. If it counted, a large request could never be served.
        """
        limit = slack * self.limit
        if self.total - excluded >= limit and self._used[tenant] - excluded >= limit / self._tenants:
            raise QueueFullError(f"{self._message}; try again shortly")

    def add(self, tenant: str, amount: int) -> None:
        self._used[tenant] += amount
        self.total += amount


class Ticket:
    """What one HTTP request or RPC holds of the quotas. Leaving its `with` block gives it all back."""

    def __init__(self, tenant: str, memory: Quota) -> None:
        self.tenant = tenant
        self.arrival = time.monotonic_ns()
        self.body_bytes = 0
        self.request_id = ""  # what the logs call it
        self.is_off_loop = False  # whether the call is waiting for a worker thread, or running on one
        self._memory = memory
        self._held = 0
        self._taken: list[Quota] = []

    def take(self, quota: Quota, slack: float = 1) -> None:
        """Takes one unit of another quota, such as a connection, until the call ends. It raises if there is none."""
        quota.check(self.tenant, slack)
        quota.add(self.tenant, 1)
        self._taken.append(quota)

    def hold(self, size: int) -> None:
        """Counts memory that is already in use. A negative size gives some back."""
        self._held += size
        self._memory.add(self.tenant, size)

    def reserve(self, size: int) -> None:
        """As `hold`, but raises if memory is full. Small calls get twice the room, so large ones cannot starve them."""
        is_small = self._held + size <= _SMALL_BYTES
        self._memory.check(self.tenant, slack=2 if is_small else 1, excluded=self._held)
        self.hold(size)

    def __enter__(self) -> "Ticket":
        return self

    def __exit__(self, *_: object) -> None:
        self.hold(-self._held)
        for quota in self._taken:
            quota.add(self.tenant, -1)
