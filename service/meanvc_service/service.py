"""The running service: its parts, their lifetimes, and the way in for every transport."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from meanvc_service.access.keyring import Keyring
from meanvc_service.access.tenants import Caller
from meanvc_service.catalogue import Catalogue
from meanvc_service.messages import Conversion, Draining
from meanvc_service.metrics import Metrics
from meanvc_service.problems import DrainingError
from meanvc_service.session import Channel, Session
from meanvc_service.settings import Settings
from meanvc_service.stream import Stream
from meanvc_service.turnstile import Turnstile
from meanvc_service.upkeep import StoreWatcher, end_voice, watch_keys
from meanvc_service.voices.library import VoiceLibrary
from meanvc_service.voices.opening import open_store
from meanvc_service.voices.store import VoiceStore
from meanvc_service.workers import wire
from meanvc_service.workers.capacity import Capacity, Transport
from meanvc_service.workers.pool import Pool


@dataclass
class Service:
    settings: Settings
    keyring: Keyring
    catalogue: Catalogue
    metrics: Metrics
    pool: Pool
    store: VoiceStore
    store_watcher: StoreWatcher
    voices: VoiceLibrary
    enrolments: Turnstile
    file_conversions: Turnstile
    sessions: set[Session] = field(default_factory=set)
    streams: set[Stream] = field(default_factory=set)
    draining: bool = False

    async def set_up(self, caller: Caller, conversion: Conversion) -> wire.Setup:
        caller.require_leave_to_use(conversion.voice)
        model = self.catalogue.choose(conversion.model)
        profile = model.manifest.profile(conversion.profile)
        model.manifest.check_pitch(conversion.pitch)
        timbre = await self.voices.timbre(caller.tenant, conversion.voice, model)
        return wire.Setup(model.name, timbre, profile, conversion.pitch, conversion.seed)

    @contextmanager
    def open_session(
        self, caller: Caller, channel: Channel, voice_id: str, setup: wire.Setup
    ) -> Iterator[Session]:
        """However it ends, it leaves one usage record."""
        self.sessions.add(session := Session(caller, channel, setup.kind, voice_id))
        session.log_start()
        try:
            yield session
        except Exception as error:
            session.stop(error)
            session.raise_if_failed()
            raise
        finally:
            self.sessions.remove(session)
            session.log_usage()

    @contextmanager
    def open_stream(
        self, caller: Caller, transport: Transport, voice_id: str, setup: wire.Setup, rate: int
    ) -> Iterator[tuple[Session, Stream]]:
        self.refuse_if_draining()
        max_delay_seconds = self.settings.max_delay_ms / 1000
        with (
            caller.tenant.hold("streams"),
            self.pool.admit(setup.kind, rate, transport) as worker,
            self.open_session(caller, transport, voice_id, setup) as session,
        ):
            key = next(self.pool.keys)
            stream = Stream(worker, key, setup, rate, max_delay_seconds, self.metrics)
            self.streams.add(stream)
            try:
                yield session, stream
            finally:
                self.streams.remove(stream)
                session.seconds, session.gap_seconds = stream.seconds_converted_and_skipped
                stream.close()

    async def delete_voice(self, caller: Caller, voice_id: str) -> None:
        """Other replicas learn of it from the store."""
        await self.voices.delete(caller.tenant, voice_id)
        end_voice(self.sessions, voice_id)

    def refuse_if_draining(self) -> None:
        if self.draining:
            self.metrics.refusals.labels("draining").inc()
            raise DrainingError

    def start_draining(self) -> None:
        self.draining = True
        for stream in self.streams:
            stream.announce(Draining(deadline_ms=round(1000 * self.settings.drain_seconds)))

    def stop_sessions(self) -> None:
        for session in self.sessions:
            session.stop(DrainingError())


@asynccontextmanager
async def run_service(
    settings: Settings, keyring: Keyring, catalogue: Catalogue, capacity: Capacity
) -> AsyncIterator[Service]:
    """Enters when the store is open and the workers and presets are warm."""
    metrics, workers = Metrics(), capacity.workers
    pool = Pool(catalogue, capacity, metrics)
    async with aclosing(await open_store(settings)) as store, pool.running():
        voices = VoiceLibrary(store, pool, catalogue, metrics)
        await voices.load_presets()
        uploads = Turnstile(2 * workers, metrics), Turnstile(workers + 1, metrics)
        watcher = StoreWatcher(store, metrics)
        service = Service(
            settings, keyring, catalogue, metrics, pool, store, watcher, voices, *uploads
        )
        watchers = watch_keys(keyring, metrics), watcher.watch(service.sessions)
        tasks = [asyncio.create_task(watching) for watching in watchers]
        try:
            yield service
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
