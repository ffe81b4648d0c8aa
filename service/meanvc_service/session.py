"""One stream's or file's use of the service: who, in which voice, and how it ended."""

import asyncio
import logging
import uuid
from typing import Literal, TypeAlias

from meanvc_core.errors import MeanVCError
from meanvc_service.access.tenants import Caller, Tenant
from meanvc_service.problems import for_the_client, kind_of
from meanvc_service.workers.capacity import Kind

log = logging.getLogger(__name__)

Channel: TypeAlias = Literal["websocket", "webrtc", "file"]


def call_name(tenant: Tenant, stream_id: str) -> str:
    """Under which replicas tell each other to end a call. No voice's id has a colon."""
    return f"call:{tenant.name}:{stream_id}"


class Session:
    def __init__(self, caller: Caller, channel: Channel, kind: Kind, voice_id: str) -> None:
        self.id, self.caller, self.voice_id = uuid.uuid4().hex, caller, voice_id
        self.channel, self._kind = channel, kind
        self.seconds = self.gap_seconds = 0.0
        self.error: MeanVCError | None = None
        self._stopped = asyncio.Event()

    def stop(self, error: Exception | None = None) -> None:
        """End it from outside, or say why it ended. The first cause is the one that counts."""
        if not self._stopped.is_set():
            self.error = for_the_client(error, self.id) if error else None
            self._stopped.set()

    def raise_if_failed(self) -> None:
        if self.error:
            raise self.error

    async def until_stopped(self) -> None:
        await self._stopped.wait()
        self.raise_if_failed()

    def log_start(self) -> None:
        log.info("start", extra=self._fields())

    def log_usage(self) -> None:
        usage = {
            "seconds": round(self.seconds, 3),
            "gap_seconds": round(self.gap_seconds, 3),
            "outcome": kind_of(self.error).code if self.error else "ok",
        }
        log.info("usage", extra=self._fields() | usage)

    def _fields(self) -> dict[str, object]:
        who = {"stream_id": self.id, "tenant": self.caller.tenant.name, "channel": self.channel}
        return who | self._kind._asdict()
