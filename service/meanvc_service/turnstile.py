"""Bounds the uploads that are arriving, waiting or worked on at one time."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from meanvc_service.access.tenants import Tenant
from meanvc_service.metrics import Metrics
from meanvc_service.problems import FullError

MAX_WAITING_UPLOADS = 64
BUSY_TENANTS = 4  # it takes this many to hold up another


class Turnstile:
    """A bounded number of requests have a place, and a few of each tenant's have a turn."""

    def __init__(self, turns: int, metrics: Metrics) -> None:
        self._own_turns: dict[Tenant, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(turns)
        )
        self._all_turns, self._metrics = asyncio.Semaphore(BUSY_TENANTS * turns), metrics
        self._room = turns + MAX_WAITING_UPLOADS

    @asynccontextmanager
    async def turn(self, tenant: Tenant) -> AsyncIterator[None]:
        async with self._own_turns[tenant], self._all_turns:
            yield

    @contextmanager
    def place(self) -> Iterator[None]:
        if not self._room:
            self._metrics.refusals.labels("busy").inc()
            raise FullError("Too many uploads are waiting. Try again shortly.")
        self._room -= 1
        try:
            yield
        finally:
            self._room += 1
