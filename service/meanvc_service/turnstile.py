"""Bounds the uploads that are arriving, waiting or worked on at one time."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from meanvc_service.metrics import Metrics
from meanvc_service.problems import FullError

MAX_WAITING_UPLOADS = 64


class Turnstile:
    """A bounded number of requests have a place, and a few of those at a time have a `turn`."""

    def __init__(self, turns: int, metrics: Metrics) -> None:
        self.turn, self._metrics = asyncio.Semaphore(turns), metrics
        self._room = turns + MAX_WAITING_UPLOADS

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
