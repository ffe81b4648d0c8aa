"""A stream over WebRTC: the audio track carries audio, and a data channel controls it."""

import asyncio
import time
from contextlib import suppress

import numpy as np
from aiortc import RTCDataChannel

from meanvc_core.errors import BadRequestError, TooLargeError
from meanvc_core.units import SAMPLE_RATE
from meanvc_service import messages, problems
from meanvc_service.control import Controls, fail_when_idle, parse
from meanvc_service.messages import Message
from meanvc_service.service import Service
from meanvc_service.session import Session
from meanvc_service.stream import Stream
from meanvc_service.webrtc.codecs import FRAMES_PER_SECOND
from meanvc_service.webrtc.peer import Peer

SILENT_SECONDS = 10  # to connect in, too. Browsers send packets even when muted
MAX_WAITING_MESSAGES, MAX_UNSENT_BYTES = 64, 1 << 16
GOODBYE_SECONDS = 0.5


class Call:
    def __init__(self, peer: Peer, service: Service, session: Session, stream: Stream) -> None:
        self.session, self._peer, self._service, self._stream = session, peer, service, stream
        self._controls = Controls(service, session, stream)
        self._channel: RTCDataChannel | None = None
        self._unsent: list[Message] = [stream.ready(session.id, session.voice_id, peer.encoding)]
        self._inbox: asyncio.Queue[str | bytes] = asyncio.Queue()
        self._hung_up, self._finishing = asyncio.Event(), False
        # Silence plays for the stream's delay, so that from then on no chunk's frames come late.
        self._frame_size = peer.codec.rate // FRAMES_PER_SECOND
        chunk, lag = stream.profile.chunk_samples, stream.lag_samples
        silence = -(-(chunk + lag) * peer.codec.rate // SAMPLE_RATE) - self._frame_size
        self._silent_frames, rest = divmod(silence, self._frame_size)
        self._held = np.zeros(rest, np.float32)
        peer.expect_bursts(*(n * FRAMES_PER_SECOND // SAMPLE_RATE for n in (chunk, chunk + lag)))
        peer.connection.on("datachannel", self._on_channel)
        peer.connection.on("connectionstatechange", self._on_state)

    def hang_up(self) -> None:
        self._hung_up.set()
        self.session.stop()

    async def run(self) -> None:
        # aiortc waits for ever for a peer to connect, and 30 s for one that has vanished.
        limit = min(SILENT_SECONDS, self._service.settings.idle_seconds)
        idle = fail_when_idle(lambda: self._peer.last_heard, limit, "Send audio or a keepalive.")
        try:
            await self._controls.run_beside(self._listen(), self._obey(), self._speak(), idle)
        except Exception as error:
            self.session.stop(error)
        if self.session.error:
            self._service.metrics.count_error(self.session.error)
            self._tell(problems.as_message(self.session.error))
        if not self._hung_up.is_set():
            with suppress(TimeoutError):  # time for the last packets and message to arrive
                await asyncio.wait_for(self._hung_up.wait(), GOODBYE_SECONDS)

    async def _listen(self) -> None:
        while True:
            frame = await self._peer.receive()
            self._send_silence(1)
            if not self._finishing:
                await self._stream.push(frame)

    async def _obey(self) -> None:
        while True:
            text = await self._inbox.get()
            if self._inbox.qsize() >= MAX_WAITING_MESSAGES:
                raise TooLargeError("Control messages are coming too fast.")
            if not isinstance(text, str):
                raise BadRequestError("Send JSON text on the data channel, and audio on the track.")
            if not self._finishing:
                self._finishing = isinstance(message := parse(text), messages.Finish)
                await self._controls.obey(message)

    async def _speak(self) -> None:
        size = self._frame_size
        while True:
            output = await self._stream.next_output()
            if isinstance(output, Message):
                self._tell(output)
                if isinstance(output, messages.Done):
                    self._peer.send(np.pad(self._held, (0, size))[:size])
                    return await self._peer.drain()
                continue
            self._send_silence(self._silent_frames)
            self._held = np.concatenate([self._held, output])
            while len(self._held) >= size:
                self._peer.send(self._held[:size])
                self._held = self._held[size:]

    def _send_silence(self, frames: int) -> None:
        for _ in range(min(frames, self._silent_frames)):
            self._peer.send(np.zeros(self._frame_size, np.float32))
            self._silent_frames -= 1

    def _on_state(self) -> None:
        if self._peer.connection.connectionState in ("closed", "failed"):
            self.hang_up()

    def _on_channel(self, channel: RTCDataChannel) -> None:
        if self._channel:
            return channel.close()
        self._channel = channel
        channel.on("message", self._on_text)
        for message in self._unsent:
            self._tell(message)
        return None

    def _on_text(self, text: str | bytes) -> None:
        self._peer.last_heard = time.monotonic()  # a keepalive holds a call that sends no audio
        if self._inbox.qsize() <= MAX_WAITING_MESSAGES:
            self._inbox.put_nowait(text)

    def _tell(self, message: Message) -> None:
        if not self._channel:
            if len(self._unsent) < MAX_WAITING_MESSAGES:
                self._unsent.append(message)
        elif self._channel.readyState == "open" and self._channel.bufferedAmount < MAX_UNSENT_BYTES:
            self._channel.send(message.to_json())
