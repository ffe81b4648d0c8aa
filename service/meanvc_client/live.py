"""A live stream that can be driven from an audio callback."""

import asyncio
import json
import logging
import math
import random
import sys
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlencode

from websockets import WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from meanvc_client.errors import ServiceError
from meanvc_client.playout import Playout
from meanvc_client.rest import DEFAULT_URL, authorisation

log = logging.getLogger(__name__)

SAMPLE_BYTES = 2
USUAL_DELAY_MS = {"fast": 80, "relaxed": 140}  # the default model's, until the server says its own
ALLOWANCE_MS = 36  # for compute and the network
WARM_UP_MS = 300  # both streams of a handover hear this much, so that the new one is in its stride
BLOCK_MS, SLACK_MS, MAX_UNSENT_MESSAGES = 20, 200, 200
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS, KEEPALIVE_SECONDS, TIMEOUT_SECONDS = 0.1, 2, 0.5, 3
KEEPALIVE, FINISH = '{"type": "keepalive"}', '{"type": "finish"}'


@dataclass(eq=False)
class _Leg:
    """One connection. Places are in bytes of the input."""

    socket: ClientConnection
    first: int  # where its input starts
    heard_from: int  # where its output starts to be used
    heard_until: int = sys.maxsize
    outbox: asyncio.Queue[bytes | str] = field(default_factory=asyncio.Queue)
    replace: asyncio.Event = field(default_factory=asyncio.Event)


class LiveStream:
    """16-bit mono in, and the same `delay_ms` later in another voice.

    No method but `wait_ready` and `close` ever waits, so it serves sync and async code alike. It
    connects on a thread of its own, retries, and moves to another replica when its own drains.
    On any failure the output is silence, never the input.
    """

    def __init__(
        self,
        voice: str,
        url: str = DEFAULT_URL,
        api_key: str | None = None,
        *,
        sample_rate: int = 16000,
        model: str | None = None,
        profile: str = "fast",
        pitch: float = 0,
        delay_ms: int | None = None,
    ) -> None:
        self.error: ServiceError | None = None  # why it is silent until the next `update`
        self.delay_ms = delay_ms or USUAL_DELAY_MS.get(profile, USUAL_DELAY_MS["relaxed"])
        self._follows_server = delay_ms is None
        self._url = f"ws{url.removeprefix('http').rstrip('/')}/v1/stream"
        self._headers, self._rate = authorisation(api_key), sample_rate
        self._query: dict[str, str | float] = {
            "voice": voice,
            "pitch": pitch,
            "profile": profile,
            "sample_rate": sample_rate,
            **({"model": model} if model else {}),
        }
        self._playout = Playout(*map(self._bytes, (self.delay_ms, BLOCK_MS, SLACK_MS)))
        self._legs: list[_Leg] = []
        self._pushed = self._late_when_noted = 0
        self._settled, self._updated = threading.Event(), asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._main = self._loop.create_task(self._stay_connected())
        self._thread = threading.Thread(target=self._run, name="meanvc", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def late_ms(self) -> float:
        """Audio that came back too late to be played. If this grows, raise `delay_ms`."""
        return 1000 * self._playout.late / SAMPLE_BYTES / self._rate

    def wait_ready(self, timeout: float = 10) -> None:
        """Wait for the first connection. Raises a lasting refusal, or `TimeoutError`."""
        if not self._settled.wait(timeout):
            raise TimeoutError(f"No connection to {self._url} after {timeout:g} s.")
        if self.error:
            raise self.error

    def push(self, audio: bytes) -> None:
        """Send whole samples."""
        if len(audio) % SAMPLE_BYTES:
            raise ValueError("Push whole 16-bit samples: an even number of bytes.")
        self._playout.advance(len(audio))
        self._soon(self._send_audio, bytes(audio))

    def pull(self, size: int) -> bytes:
        """The next `size` bytes of output, with silence for whatever is not there."""
        return self._playout.read(size)

    def process(self, audio: bytes) -> bytes:
        """Push, and pull as much."""
        self.push(audio)
        return self.pull(len(audio))

    def update(self, voice: str | None = None, pitch: float | None = None) -> None:
        given = {"voice": voice, "pitch": pitch}
        self._soon(self._send_update, {name: v for name, v in given.items() if v is not None})

    def close(self) -> None:
        self._soon(self._main.cancel)
        self._thread.join()

    def _bytes(self, milliseconds: int) -> int:
        return SAMPLE_BYTES * (milliseconds * self._rate // 1000)

    def _soon(self, action: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # closed
            self._loop.call_soon_threadsafe(action, *arguments)

    # All that follows runs on the stream's own thread.

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._main]))

    def _send_audio(self, audio: bytes) -> None:
        self._pushed += len(audio)
        for leg in list(self._legs):
            leg.outbox.put_nowait(audio)
            if self._pushed >= leg.heard_until:
                self._legs.remove(leg)
                leg.outbox.put_nowait(FINISH)
            elif leg.outbox.qsize() > MAX_UNSENT_MESSAGES:
                leg.socket.transport.abort()

    def _send_update(self, change: dict[str, str | float]) -> None:
        self._query |= change
        self._updated.set()
        for leg in self._legs:
            leg.outbox.put_nowait(json.dumps({"type": "update", **change}))

    def _repeat_update(self) -> None:
        self._send_update({name: self._query[name] for name in ("voice", "pitch")})

    async def _stay_connected(self) -> None:
        pause = FIRST_RETRY_SECONDS
        async with asyncio.TaskGroup() as tasks:
            while True:
                if self.error:  # only another voice or pitch can cure it
                    await self._updated.wait()
                self._updated.clear()
                if leg := await self._open():
                    tasks.create_task(self._carry(leg))
                    self._settled.set()
                    await leg.replace.wait()
                if leg or self._legs:  # an old leg is draining, so time is short
                    pause = FIRST_RETRY_SECONDS
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, LAST_RETRY_SECONDS)

    async def _open(self) -> _Leg | None:
        query = dict(self._query)
        async with AsyncExitStack() as stack:
            try:
                socket = await stack.enter_async_context(self._connect(query))
                ready = _check(await asyncio.wait_for(socket.recv(), TIMEOUT_SECONDS))
            except (OSError, WebSocketException, ServiceError) as error:
                self._note(error)
                return None
            stack.pop_all()
        self.error = None
        self._allow_for(ready["delay_ms"])
        heard_from = self._pushed + (self._bytes(WARM_UP_MS) if self._legs else 0)
        for old in self._legs:
            old.heard_until = min(old.heard_until, heard_from)
        self._legs.append(leg := _Leg(socket, self._pushed, heard_from))
        if query != self._query:
            self._repeat_update()
        return leg

    def _allow_for(self, server_delay_ms: float) -> None:
        needed = BLOCK_MS * math.ceil((server_delay_ms + ALLOWANCE_MS) / BLOCK_MS)
        if self._follows_server and needed > self.delay_ms:
            self._playout.postpone(self._bytes(needed) - self._bytes(self.delay_ms))
            self.delay_ms = needed

    def _connect(self, query: dict[str, str | float]) -> connect:
        return connect(
            f"{self._url}?{urlencode(query)}",
            additional_headers=self._headers,
            compression=None,
            open_timeout=TIMEOUT_SECONDS,
            ping_interval=1,
            ping_timeout=TIMEOUT_SECONDS,
            close_timeout=0.5,
        )

    async def _carry(self, leg: _Leg) -> None:
        sender, place = asyncio.create_task(_send_all(leg)), leg.first
        try:
            async for message in leg.socket:
                if isinstance(message, bytes):
                    start, end = max(leg.heard_from - place, 0), max(leg.heard_until - place, 0)
                    self._playout.write(place + start, message[start:end])
                    place += len(message)
                    self._note_lateness()
                elif (notice := _check(message))["type"] == "draining":
                    leg.replace.set()
                elif notice["type"] == "update_failed":  # so ask for whichever is wanted by then
                    self._loop.call_later(LAST_RETRY_SECONDS, self._repeat_update)
        except (WebSocketException, ServiceError) as error:
            self._note(error)
        finally:
            sender.cancel()
            leg.replace.set()
            if leg in self._legs:
                self._legs.remove(leg)
            await leg.socket.close()

    def _note_lateness(self) -> None:
        if self._playout.late > 2 * self._late_when_noted:  # ever more rarely
            self._late_when_noted = self._playout.late
            log.warning("%.0f ms of audio has come too late. Raise delay_ms.", self.late_ms)

    def _note(self, error: Exception) -> None:
        if isinstance(error, ServiceError) and not error.passing:
            log.error("The stream is silent until its next update: %s", error)
            self.error = error
            self._settled.set()
        else:
            log.warning("The stream will connect again: %s", error)


async def _send_all(leg: _Leg) -> None:
    with suppress(WebSocketException):  # the receiving side reports it
        while True:
            try:
                async with asyncio.timeout(KEEPALIVE_SECONDS):
                    message = await leg.outbox.get()
            except TimeoutError:
                message = KEEPALIVE
            await leg.socket.send(message)


def _check(text: str | bytes) -> dict[str, Any]:
    """A control message, unless it is an error."""
    message: dict[str, Any] = json.loads(text)
    if message["type"] == "error":
        raise ServiceError(message["code"], message["message"])
    return message
