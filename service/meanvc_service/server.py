"""Runs the application on uvicorn, and drains its streams before stopping."""

import asyncio
import gc
import logging
import resource
import socket
import sys
import time
from contextlib import aclosing
from typing import Any

import uvicorn
import uvloop

from meanvc_service.access.keyring import Keyring
from meanvc_service.app import create_app
from meanvc_service.catalogue import Catalogue
from meanvc_service.logs import log_to_stderr
from meanvc_service.problems import UnavailableError
from meanvc_service.routes.websocket import MAX_MESSAGE_BYTES
from meanvc_service.service import Service, run_service
from meanvc_service.settings import Settings
from meanvc_service.webrtc.exchange import Exchange
from meanvc_service.workers.capacity import Capacity
from meanvc_service.workers.costs import measured_capacity

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    """Returns after SIGINT or SIGTERM."""
    log_to_stderr()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would put audio on a disk
    keyring = Keyring(settings)
    with _bind(settings.host, settings.port) as listener:
        _drop_stuck_peers(listener, settings.idle_seconds)
        catalogue = Catalogue.open(settings.model, settings.cache_dir, settings.models_dir)
        capacity = measured_capacity(catalogue, settings.workers, settings.max_streams)
        uvloop.run(_serve(settings, keyring, catalogue, capacity, listener))


async def _serve(
    settings: Settings,
    keyring: Keyring,
    catalogue: Catalogue,
    capacity: Capacity,
    listener: socket.socket,
) -> None:
    async with (
        run_service(settings, keyring, catalogue, capacity) as service,
        aclosing(Exchange(service)) as exchange,
    ):
        await _Server(service, exchange).serve([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Bound before the slow part of starting, so that a port in use shows at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise UnavailableError(f"Cannot listen on {host} port {port}: {error.strerror}.") from error


def _drop_stuck_peers(listener: socket.socket, seconds: float) -> None:
    """Closing waits for unsent bytes, which a peer that never reads would hold for ever."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(2000 * seconds))


class _Server(uvicorn.Server):
    def __init__(self, service: Service, exchange: Exchange) -> None:
        self._service = service
        config = uvicorn.Config(
            create_app(service, exchange),
            lifespan="off",
            log_config=None,
            log_level="warning",
            server_header=False,
            timeout_keep_alive=75,  # past a proxy's usual 60, lest it reuse a closed connection
            timeout_graceful_shutdown=3,  # draining has had its time by then
            ws="websockets-sansio",
            ws_max_size=4 * MAX_MESSAGE_BYTES,  # a message nearer the limit gets an explanation
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # a fast sender's pong waits behind its audio
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # a full collection of everything loaded so far would hold up audio
        host, port, *_ = self.servers[0].sockets[0].getsockname()
        capacity = self._service.pool.capacity
        log.info(
            "Ready on http://%s:%d for %d streams (workers: %d)",
            *(f"[{host}]" if ":" in host else host, port, capacity.streams, capacity.workers),
        )

    def handle_exit(self, sig: int, frame: Any) -> None:
        """Unlike uvicorn's, this does not raise the signal again, which would skip our clean-up."""
        self.force_exit, self.should_exit = self.should_exit, True

    @property
    def _busy(self) -> bool:
        return bool(self.server_state.tasks or self._service.streams) and not self.force_exit

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Uvicorn closes every WebSocket at once, so draining must come first."""
        self._service.start_draining()
        deadline = time.monotonic() + self._service.settings.drain_seconds
        if self._busy:
            log.info("Waiting for open streams and requests. Signal again to stop now.")
        while self._busy and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        self._service.stop_sessions()
        self.force_exit = False  # so that all are told, briefly
        await super().shutdown(sockets)
