"""What the requests in the server hold, counted against their tenants."""

import time
from collections import Counter

from jax_engine.serve.errors import QueueFullError

_SMALL_BYTES = 2**18


class Quota:
    """One tenant may take all of it, and each other can then still take its even share."""

    def __init__(self, limit: int, tenants: int, complaint: str) -> None:
        self.limit = limit
        self.total = 0
        self._tenants = max(tenants, 1)
        self._complaint = complaint
        self._used: Counter[str] = Counter()

    def check(self, tenant: str, slack: float = 1, own: int = 0) -> None:
        """`own` is what the asking request holds. It is left out, or a large one could never be served."""
        limit = slack * self.limit
        if self.total - own >= limit and self._used[tenant] - own >= limit / self._tenants:
            raise QueueFullError(f"{self._complaint}; try again shortly")

    def add(self, tenant: str, amount: int) -> None:
        self._used[tenant] += amount
        self.total += amount


class Ticket:
    """One HTTP request or RPC, and the memory that it holds until its reply has been sent."""

    def __init__(self, tenant: str, memory: Quota) -> None:
        self.tenant = tenant
        self.arrival = time.monotonic_ns()
        self.body_bytes = 0
        self.is_with_workers = False
        self._memory = memory
        self._held = 0
        self._taken: list[Quota] = []

    def take(self, quota: Quota, slack: float = 1) -> None:
        """Takes one of something else, for as long as the memory, or refuses."""
        quota.check(self.tenant, slack)
        quota.add(self.tenant, 1)
        self._taken.append(quota)

    def hold(self, size: int) -> None:
        """Counts memory that is already in use. A negative size gives some back."""
        self._held += size
        self._memory.add(self.tenant, size)

    def reserve(self, size: int) -> None:
        """As `hold`, or refuses. Small requests have more room, so that a few large ones cannot shut them out."""
        self._memory.check(self.tenant, slack=2 if self._held + size <= _SMALL_BYTES else 1, own=self._held)
        self.hold(size)

    def __enter__(self) -> "Ticket":
        return self

    def __exit__(self, *_: object) -> None:
        self.hold(-self._held)
        for quota in self._taken:
            quota.add(self.tenant, -1)
