"""The running service: its parts, their lifetimes, and the way in for every transport."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from meanvc_service.catalogue import Catalogue
from meanvc_service.messages import Conversion, Draining
from meanvc_service.metrics import Metrics
from meanvc_service.problems import DrainingError
from meanvc_service.settings import Settings
from meanvc_service.stream import Stream
from meanvc_service.turnstile import Turnstile
from meanvc_service.voices.library import VoiceLibrary
from meanvc_service.voices.sqlite import SqliteStore
from meanvc_service.voices.store import VoiceStore
from meanvc_service.workers import wire
from meanvc_service.workers.capacity import Capacity, Transport
from meanvc_service.workers.pool import Pool


@dataclass
class Service:
    settings: Settings
    catalogue: Catalogue
    metrics: Metrics
    pool: Pool
    voices: VoiceLibrary
    enrolments: Turnstile
    file_conversions: Turnstile
    streams: set[Stream] = field(default_factory=set)
    draining: bool = False
    stopping: bool = False  # the time for draining is up

    async def set_up(self, conversion: Conversion) -> wire.Setup:
        model = self.catalogue.choose(conversion.model)
        profile = model.manifest.profile(conversion.profile)
        model.manifest.check_pitch(conversion.pitch)
        timbre = await self.voices.timbre(conversion.voice, model)
        return wire.Setup(model.name, timbre, profile, conversion.pitch, conversion.seed)

    @contextmanager
    def open_stream(self, setup: wire.Setup, rate: int, transport: Transport) -> Iterator[Stream]:
        self.refuse_if_draining()
        max_delay_seconds = self.settings.max_delay_ms / 1000
        with self.pool.admit(setup.kind, rate, transport) as worker:
            key = next(self.pool.keys)
            stream = Stream(worker, key, setup, rate, max_delay_seconds, self.metrics)
            self.streams.add(stream)
            try:
                yield stream
            finally:
                self.streams.remove(stream)
                stream.close()

    def refuse_if_draining(self) -> None:
        if self.draining:
            self.metrics.refusals.labels("draining").inc()
            raise DrainingError

    def start_draining(self) -> None:
        self.draining = True
        for stream in self.streams:
            stream.announce(Draining(deadline_ms=round(1000 * self.settings.drain_seconds)))


@asynccontextmanager
async def run_service(
    settings: Settings, catalogue: Catalogue, capacity: Capacity
) -> AsyncIterator[Service]:
    """Enters when the store is open and the workers and presets are warm."""
    metrics, workers = Metrics(), capacity.workers
    pool = Pool(catalogue, capacity, metrics)
    async with aclosing(await _open_store(settings)) as store, pool.running():
        voices = VoiceLibrary(store, pool, catalogue, metrics)
        await voices.load_presets()
        uploads = Turnstile(2 * workers, metrics), Turnstile(workers + 1, metrics)
        yield Service(settings, catalogue, metrics, pool, voices, *uploads)


async def _open_store(settings: Settings) -> VoiceStore:
    if settings.redis_url is None:
        return await SqliteStore.open(settings.data_dir)
    from meanvc_service.voices.redis import RedisStore  # slow to import, and often not needed

    return await RedisStore.open(str(settings.redis_url))
