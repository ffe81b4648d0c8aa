"""One end of a call, with one audio track each way. Callers in tests and load tests use it too."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
from aiortc import (
    MediaStreamTrack,
    RTCBundlePolicy,
    RTCConfiguration,
    RTCIceServer,
    RTCPeerConnection,
    RTCSessionDescription,
)
from aiortc.rtp import RtpPacket

from meanvc_core.units import Samples
from meanvc_service.webrtc import internals
from meanvc_service.webrtc.codecs import CODECS, Codec
from meanvc_service.webrtc.jitter import JitterBuffer

# Packets leave a little over 50 times a second at most, so that a late one's delay is shed.
PACE_SECONDS, CATCH_UP_SECONDS = 0.019, 0.016
USUAL_QUEUE, SPARE_QUEUE = 2, 8


class _PacedTrack(MediaStreamTrack):
    """aiortc sends as fast as a track yields."""

    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self.queue: deque[av.Packet[Any]] = deque()
        self.usual, self.most = USUAL_QUEUE, USUAL_QUEUE + SPARE_QUEUE
        self.added = asyncio.Event()
        self._next_turn = 0.0

    async def recv(self) -> "av.Packet[Any]":
        while not self.queue:
            self.added.clear()
            await self.added.wait()
        turn = max(self._next_turn, now := time.monotonic())
        await asyncio.sleep(turn - now)
        behind = len(self.queue) > self.usual
        self._next_turn = turn + (CATCH_UP_SECONDS if behind else PACE_SECONDS)
        return self.queue.popleft()


class Peer:
    codec: Codec  # once the remote description is set
    encoding: str
    buffer: JitterBuffer

    def __init__(self, network: internals.Network, ice_servers: list[RTCIceServer]) -> None:
        # With no list at all, aiortc would ask a public STUN server.
        configuration = RTCConfiguration(ice_servers, bundlePolicy=RTCBundlePolicy.MAX_BUNDLE)
        self.connection = RTCPeerConnection(configuration)
        self.last_heard = time.monotonic()
        self._track, self._sent_samples = _PacedTrack(), 0
        self._arrived = asyncio.Event()
        self.transceiver = self.connection.addTransceiver(self._track, "sendrecv")
        internals.confine(self.transceiver, network)

    async def set_remote(self, description: RTCSessionDescription) -> None:
        await self.connection.setRemoteDescription(description)
        agreed = internals.agreed_codec(self.transceiver)
        self.codec = CODECS[agreed.mimeType.lower()]()
        self.encoding = agreed.name.lower()
        self.buffer = JitterBuffer(self.codec)
        internals.divert_packets(self.transceiver.receiver, self.on_packet)

    def expect_bursts(self, usual: int, longest: int) -> None:
        """So many frames may be queued at once with no stall to blame."""
        self._track.usual = max(usual, USUAL_QUEUE)
        self._track.most = max(longest, USUAL_QUEUE) + SPARE_QUEUE

    def on_packet(self, packet: RtpPacket) -> None:
        self.last_heard = time.monotonic()
        self.buffer.add(packet.timestamp, packet.payload, self.last_heard)
        self._arrived.set()

    async def receive(self) -> Samples:
        """The next 20 ms, when it is due. From the first packet on, there always is one."""
        while (due := self.buffer.due()) is None or due > time.monotonic() + 0.001:
            self._arrived.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(due and due - time.monotonic()):
                    await self._arrived.wait()
        return self.buffer.release()

    def send(self, frame: Samples) -> None:
        """Queue exactly 20 ms."""
        packet = av.Packet(self.codec.encode(frame))
        packet.pts, packet.time_base = self._sent_samples, Fraction(1, self.codec.rate)
        self._sent_samples += len(frame)
        self._track.queue.append(packet)
        if len(self._track.queue) > self._track.most:  # after a stall, the oldest go
            self._track.queue.popleft()
        self._track.added.set()

    async def drain(self) -> None:
        """Wait as long as the queued frames take to leave."""
        await asyncio.sleep(len(self._track.queue) * PACE_SECONDS)
