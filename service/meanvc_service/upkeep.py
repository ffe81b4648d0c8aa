"""Follows what changes outside this process: the tenants file, and what other replicas have ended.

Both are polled. Unlike a subscription, a poll misses nothing while the other side is down.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from meanvc_core.errors import MeanVCError, in_full
from meanvc_service.access.keyring import Keyring
from meanvc_service.metrics import Metrics
from meanvc_service.problems import UnavailableError, VoiceDeletedError
from meanvc_service.session import Session, call_name
from meanvc_service.voices.store import VoiceStore

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


def end_voice(sessions: Iterable[Session], voice_id: str) -> None:
    for session in sessions:
        if session.voice_id == voice_id:
            session.stop(VoiceDeletedError())


async def watch_keys(keyring: Keyring, metrics: Metrics) -> None:
    async def reload() -> None:
        keyring.load(await asyncio.to_thread(keyring.read_file))

    if not keyring.keyless:
        await _poll("The tenants file", reload, lambda fault: metrics.keys_stale.set(bool(fault)))


class StoreWatcher:
    def __init__(self, store: VoiceStore, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        self._fault: Exception | None = None

    def require_well(self) -> None:
        """So that no enrolment queues and works only to find that it cannot be stored."""
        if isinstance(self._fault, UnavailableError):
            raise UnavailableError(str(self._fault))

    async def watch(self, sessions: set[Session]) -> None:
        await _poll("The voice store", lambda: self._look(sessions), self._report)

    async def _look(self, sessions: set[Session]) -> None:
        calls = {call_name(s.caller.tenant, s.id): s for s in sessions if s.channel == "webrtc"}
        for name in await self._store.ended([*calls, *{each.voice_id for each in sessions}]):
            if name in calls:
                calls[name].stop()
            else:
                end_voice(sessions, name)
        if await self._store.tend():
            log.error("The voice store has lost all its data. Restore it from a backup.")
            self._metrics.store_losses.inc()

    def _report(self, fault: Exception | None) -> None:
        self._fault = fault
        self._metrics.store_up.set(not fault)


async def _poll(
    what: str, look: Callable[[], Awaitable[None]], report: Callable[[Exception | None], None]
) -> None:
    """A fault is logged when it starts and when it ends."""
    task, told = asyncio.current_task(), None
    while task and not task.cancelling():  # a call to Redis can swallow the cancellation itself
        try:
            await look()
        except Exception as error:
            report(error)
            if told != (told := in_full(error)):
                expected = isinstance(error, MeanVCError | OSError)
                log.error("%s has a fault: %s", what, told, exc_info=not expected)
        else:
            report(None)
            if told:
                log.info("%s is well again.", what)
            told = None
        await asyncio.sleep(POLL_SECONDS)
