"""Follows what changes outside this process: the tenants file, and what other replicas have ended.

Both are polled. Unlike a subscription, a poll misses nothing while the other side is down.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from meanvc_core.errors import MeanVCError, in_full
from meanvc_service.access.keyring import Keyring
from meanvc_service.metrics import Metrics
from meanvc_service.problems import VoiceDeletedError
from meanvc_service.session import Session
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
        await _poll("The tenants file", reload, lambda well: metrics.keys_stale.set(not well))


async def watch_store(store: VoiceStore, sessions: set[Session], metrics: Metrics) -> None:
    async def look() -> None:
        calls = {session.id: session for session in sessions if session.channel == "webrtc"}
        for name in await store.ended([*calls, *{session.voice_id for session in sessions}]):
            if name in calls:
                calls[name].stop()
            end_voice(sessions, name)
        await store.tend()

    await _poll("The voice store", look, metrics.store_up.set)


async def _poll(
    what: str, look: Callable[[], Awaitable[None]], report: Callable[[bool], None]
) -> None:
    """A fault is logged when it starts and when it ends."""
    fault = None
    task = asyncio.current_task()
    while task and not task.cancelling():  # a call to Redis can swallow the cancellation itself
        try:
            await look()
            if fault:
                log.info("%s is well again.", what)
            fault = None
        except Exception as error:
            if fault != (fault := in_full(error)):
                expected = isinstance(error, MeanVCError | OSError)
                log.error("%s has a fault: %s", what, fault, exc_info=not expected)
        report(not fault)
        await asyncio.sleep(POLL_SECONDS)
