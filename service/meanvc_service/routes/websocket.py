"""A stream over a WebSocket: binary messages are audio, and text messages control it."""

import asyncio
import time
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from meanvc_core.audio import pcm
from meanvc_core.errors import TooLargeError
from meanvc_service import messages, problems
from meanvc_service.control import first_to_end, obey, parse
from meanvc_service.messages import Message, StreamParameters
from meanvc_service.routes import Running
from meanvc_service.service import Service
from meanvc_service.stream import Stream

router = APIRouter()

MAX_MESSAGE_BYTES = 1 << 20
GOODBYE_SECONDS = 2  # for an error to reach a client that may not be reading


@router.websocket("/stream")
async def stream_audio(websocket: WebSocket, service: Running) -> None:
    try:
        parameters = StreamParameters.model_validate(dict(websocket.query_params))
        setup = await service.set_up(parameters)
        with service.open_stream(setup, parameters.sample_rate, "websocket") as stream:
            await _Call(websocket, service, stream, parameters).run()
        await websocket.close()
    except WebSocketDisconnect:
        pass
    except Exception as error:
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await problems.close_with(websocket, problems.for_the_client(error))


class _Call:
    def __init__(
        self, websocket: WebSocket, service: Service, stream: Stream, parameters: StreamParameters
    ) -> None:
        self._websocket, self._service, self._stream = websocket, service, stream
        self._parameters = parameters
        self._last_progress = time.monotonic()

    async def run(self) -> None:
        """Returns once `done` is sent."""
        ready = self._stream.ready(self._parameters.voice, self._parameters.encoding)
        await self._websocket.accept(messages.subprotocol(self._websocket.scope))
        await self._websocket.send_text(ready.to_json())
        await first_to_end(self._read(), self._write(), self._watch())

    async def _read(self) -> None:
        decode = pcm.PcmDecoder(self._parameters.encoding, self._parameters.channels)
        while True:
            message = await self._receive()
            self._last_progress = time.monotonic()
            if isinstance(message, bytes):
                await self._stream.push(decode(message))
                continue
            await obey(message, self._stream, self._service)
            if isinstance(message, messages.Finish):
                break
        while (event := await self._websocket.receive())["type"] != "websocket.disconnect":
            pass  # whatever follows `finish` is ignored
        raise WebSocketDisconnect(event["code"])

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

    async def _watch(self) -> None:
        """End a call in which nothing moves: a client that is gone, silent or not reading."""
        limit = self._service.settings.idle_seconds
        while (left := self._last_progress + limit - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)
        raise problems.IdleError(
            f"Nothing moved for {limit:g} s. Send audio or a keepalive, and read while you send."
        )
