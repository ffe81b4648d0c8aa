"""A stream over a WebSocket: binary messages are audio, and text messages control it."""

import asyncio
import time
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from meanvc_core.audio import pcm
from meanvc_core.errors import TooLargeError
from meanvc_service import messages, problems
from meanvc_service.control import Controls, fail_when_idle, parse
from meanvc_service.messages import Message, StreamParameters
from meanvc_service.routes import Calling, Running
from meanvc_service.stream import Stream

router = APIRouter()

MAX_MESSAGE_BYTES = 1 << 20
TINY_BYTES, TINY_SECONDS, TINY_BURST_SECONDS = 64, 0.001, 2
GOODBYE_SECONDS = 2  # for an error to reach a client that may not be reading


@router.websocket("/stream")
async def stream_audio(websocket: WebSocket, service: Running, caller: Calling) -> None:
    try:
        asked = StreamParameters.model_validate(dict(websocket.query_params))
        setup = await service.set_up(caller, asked)
        opening = service.open_stream(caller, "websocket", asked.voice, setup, asked.sample_rate)
        with opening as (session, stream):
            call = _Call(websocket, Controls(service, session, stream), stream, asked)
            try:
                await call.run(session.id, service.settings.idle_seconds)
            except WebSocketDisconnect:
                return
        with suppress(WebSocketDisconnect):
            await websocket.close()
    except Exception as error:
        service.metrics.count_error(told := problems.for_the_client(error))
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await problems.close_with(websocket, told)


class _Call:
    def __init__(
        self, websocket: WebSocket, controls: Controls, stream: Stream, parameters: StreamParameters
    ) -> None:
        self._websocket, self._controls, self._stream = websocket, controls, stream
        self._parameters = parameters
        self._last_progress = self._tiny_paid_until = time.monotonic()

    async def run(self, stream_id: str, idle_seconds: float) -> None:
        """Returns once `done` is sent."""
        ready = self._stream.ready(stream_id, self._parameters.voice, self._parameters.encoding)
        await problems.accept(self._websocket)
        await self._websocket.send_text(ready.to_json())
        # A client may be gone, silent, or not reading.
        advice = "Send audio or a keepalive, and read while you send."
        idle = fail_when_idle(lambda: self._last_progress, idle_seconds, advice)
        await self._controls.run_beside(self._read(), self._write(), idle)

    async def _read(self) -> None:
        decode = pcm.PcmDecoder(self._parameters.encoding, self._parameters.channels)
        while True:
            message = await self._receive()
            self._last_progress = time.monotonic()
            if not isinstance(message, bytes) or len(message) < TINY_BYTES:
                await self._pace_tiny_message()
            if isinstance(message, bytes):
                await self._stream.push(decode(message))
                continue
            await self._controls.obey(message)
            if isinstance(message, messages.Finish):
                break
        while (event := await self._websocket.receive())["type"] != "websocket.disconnect":
            pass  # whatever follows `finish` is ignored
        raise WebSocketDisconnect(event["code"])

    async def _pace_tiny_message(self) -> None:
        """Audio is held back by its backlog. These have next to none, yet each takes time."""
        self._tiny_paid_until = max(self._tiny_paid_until, self._last_progress) + TINY_SECONDS
        await asyncio.sleep(
            max(self._tiny_paid_until - self._last_progress - TINY_BURST_SECONDS, 0)
        )

    async def _receive(self) -> bytes | messages.Control:
        event = await self._websocket.receive()
        if event["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(event["code"])
        audio: bytes | None = event.get("bytes")
        if audio is None:
            return parse(event["text"])
        if len(audio) > MAX_MESSAGE_BYTES:
            raise TooLargeError(f"A message may hold {MAX_MESSAGE_BYTES} bytes. Send smaller ones.")
        return audio

    async def _write(self) -> None:
        while True:
            output = await self._stream.next_output()
            if not isinstance(output, Message):
                await self._websocket.send_bytes(pcm.encode(output, self._parameters.encoding))
            else:
                await self._websocket.send_text(output.to_json())
                if isinstance(output, messages.Done):
                    return
            self._last_progress = time.monotonic()
