"""Shares streams and background jobs out among the workers, and refuses what would not fit."""

import asyncio
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TypeVar

from meanvc_core.runtime.enrolment import Enrolment, Reference
from meanvc_core.units import Samples
from meanvc_service.catalogue import Catalogue
from meanvc_service.metrics import Metrics
from meanvc_service.problems import FullError, UnavailableError
from meanvc_service.workers import wire
from meanvc_service.workers.capacity import ROUNDING, Capacity, Kind, Transport
from meanvc_service.workers.jobs import Job
from meanvc_service.workers.worker import Worker

T = TypeVar("T")

# Each kind has its own places, so that no enrolment waits for a long file.
JOBS_OF_A_KIND_PER_WORKER = 3


class Pool:
    def __init__(self, catalogue: Catalogue, capacity: Capacity, metrics: Metrics) -> None:
        self.capacity, self._metrics = capacity, metrics
        self.keys = itertools.count()
        slot_counts = {name: _slot_count(name, capacity) for name in catalogue.loaded}
        start = wire.Start(catalogue.loaded, slot_counts, dict(capacity.batch_limits))
        self.workers = [Worker(start, metrics) for _ in range(capacity.workers)]
        self._enrolments = asyncio.Semaphore(JOBS_OF_A_KIND_PER_WORKER * capacity.workers)
        self._segments = asyncio.Semaphore(JOBS_OF_A_KIND_PER_WORKER * capacity.workers)
        metrics.capacity.set(capacity.streams)
        metrics.load.set_function(lambda: round(self.load, 3))

    @property
    def load(self) -> float:
        return sum(worker.stream_load for worker in self.workers)

    @property
    def warm(self) -> bool:
        return any(worker.warm.is_set() for worker in self.workers)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once every worker is warm."""
        tasks = [asyncio.create_task(worker.run()) for worker in self.workers]
        warming = asyncio.create_task(self._warm_up())
        try:
            done, _ = await asyncio.wait([warming, *tasks], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            yield
        finally:
            for task in (warming, *tasks):
                task.cancel()
            await asyncio.gather(warming, *tasks, return_exceptions=True)

    @contextmanager
    def admit(self, kind: Kind, rate: int, transport: Transport) -> Iterator[Worker]:
        """Hold a place for a stream."""
        weight = self.capacity.weight(kind, rate, transport)
        if self.load > ROUNDING and self.load + weight > self.capacity.streams + ROUNDING:
            self._metrics.refusals.labels("full").inc()
            raise FullError("The server is full. Try again shortly, or use another replica.")
        worker = min(self.workers, key=lambda worker: worker.stream_load)
        worker.stream_load += weight
        try:
            with self._metrics.open_streams.track_inprogress():
                yield worker
        finally:
            worker.stream_load -= weight

    async def enrol(self, model: str, reference: Reference, judge: bool) -> Enrolment:
        async with self._enrolments:
            return await self._run(lambda job: job.enrol(model, reference, judge))

    async def convert(self, setup: wire.Setup, chunks: Samples) -> Samples:
        async with self._segments:
            return await self._run(lambda job: job.convert(setup, chunks))

    async def _run(self, work: Callable[[Job], Awaitable[T]]) -> T:
        """Once more if its worker fails, and no more, in case the work is the cause."""
        with suppress(UnavailableError), self._job() as job:
            return await work(job)
        with self._job() as job:
            return await work(job)

    @contextmanager
    def _job(self) -> Iterator[Job]:
        worker = min(self.workers, key=lambda worker: (worker.job_count, worker.stream_load))
        key = next(self.keys)
        worker.listeners[key] = job = Job(worker, key)
        worker.job_count += 1
        try:
            yield job
        finally:
            worker.job_count -= 1
            worker.release(key)

    async def _warm_up(self) -> None:
        for worker in self.workers:
            await worker.warm.wait()


def _slot_count(model: str, capacity: Capacity) -> int:
    kinds = [kind for kind in capacity.engine_costs if kind.model == model]
    most = max(map(capacity.streams_of, kinds), default=0)
    # Work goes to the least loaded worker, so none ever holds more than its share and one.
    return math.ceil((most + 1) / capacity.workers) + 1 + 2 * JOBS_OF_A_KIND_PER_WORKER
