"""WebRTC calls, one after another, with our jitter buffer at this end too.

aiortc cannot share a process with Locust's gevent, so each WebRTC user runs this script and reads
its reports: one JSON list of name, seconds and failure to a line.
"""

import asyncio
import json
import os
import random
import socket
import sys
import time
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import numpy as np
from aiortc import RTCRtpSender, RTCSessionDescription

from meanvc_core.audio import pcm
from meanvc_core.audio.resampler import Resampler
from meanvc_core.units import SAMPLE_RATE
from meanvc_service.webrtc.internals import Network
from meanvc_service.webrtc.peer import Peer

FRAME_SECONDS, OPUS_LOOK_AHEAD_SECONDS, TIMEOUT_SECONDS = 0.02, 0.0065, 10
SILENT_SECONDS = 3


def address_towards(url: str) -> str:
    """The one local address that reaches the service. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, 9))
        return probe.getsockname()[0]


class WebRTCCall:
    """Frame k back answers frame k sent. Its sound is older than that frame by `lag_seconds`."""

    def __init__(self, http: httpx.AsyncClient, codec: str = "opus") -> None:
        self._http, self.location = http, None
        self.peer = Peer(Network([address_towards(str(http.base_url))]), ice_servers=[])
        offered = RTCRtpSender.getCapabilities("audio").codecs
        self.peer.transceiver.setCodecPreferences([c for c in offered if c.name.lower() == codec])
        self.channel = self.peer.connection.createDataChannel("control")
        self.messages: asyncio.Queue[dict] = asyncio.Queue()
        self.channel.on("message", lambda text: self.messages.put_nowait(json.loads(text)))

    async def __aenter__(self) -> "WebRTCCall":
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.location:
            with suppress(httpx.HTTPError):
                await self._http.delete(self.location)
        await self.peer.connection.close()

    async def offer(self) -> str:
        await self.peer.connection.setLocalDescription(await self.peer.connection.createOffer())
        return self.peer.connection.localDescription.sdp

    async def connect(self, **query: object) -> float:
        """Returns the seconds that the answer took."""
        offer, asked = await self.offer(), time.monotonic()
        headers = {"Content-Type": "application/sdp"}
        reply = await self._http.post("/v1/webrtc", params=query, content=offer, headers=headers)
        taken, self.location = (
            time.monotonic() - asked,
            reply.raise_for_status().headers["Location"],
        )
        await self.peer.set_remote(RTCSessionDescription(reply.text, "answer"))
        self.ready = await asyncio.wait_for(self.messages.get(), TIMEOUT_SECONDS)
        self.lag_seconds = self.ready["delay_ms"] / 1000 - FRAME_SECONDS
        self.lag_seconds += 2 * OPUS_LOOK_AHEAD_SECONDS * (self.ready["encoding"] == "opus")
        return taken

    async def speak(self, samples: np.ndarray, started: float) -> None:
        size = round(FRAME_SECONDS * self.peer.codec.rate)
        for index in range(len(samples) // size):
            await asyncio.sleep(started + (index + 1) * FRAME_SECONDS - time.monotonic())
            self.peer.send(samples[index * size : (index + 1) * size])

    async def listen(self, frames: int, started: float):
        """Each frame, with the time since its first sample was spoken."""
        for index in range(frames):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                frame = await self.peer.receive()
            if time.monotonic() - self.peer.last_heard > SILENT_SECONDS:
                raise TimeoutError
            yield frame, time.monotonic() - started - index * FRAME_SECONDS + self.lag_seconds


def report(name: str, seconds: float | None, failure: str | None = None) -> None:
    print(json.dumps([name, seconds, failure]), flush=True)


async def one_call(
    http: httpx.AsyncClient, query: dict, speech: np.ndarray, seconds: float
) -> None:
    async with WebRTCCall(http) as call, asyncio.TaskGroup() as tasks:
        report("offer", await call.connect(**query))
        frames, started = round(seconds / FRAME_SECONDS), time.monotonic()
        tasks.create_task(call.speak(np.resize(speech, (frames + 2) * 960), started))
        concealed = 0
        async for _, delay in call.listen(frames, started):
            before, concealed = concealed, call.peer.buffer.concealed_frames
            report("delay", delay, "underrun" if concealed > before else None)
            while not call.messages.empty():
                message = call.messages.get_nowait()
                if message["type"] in ("gap", "error"):
                    report(message["type"], None, message.get("code", "gap"))


async def main(url: str, query: dict, mean_seconds: float) -> None:
    """Speech, as 16 kHz PCM, is the standard input. The key, if any, is MEANVC_API_KEY."""
    resample = Resampler(SAMPLE_RATE, 48000, shift_samples=0)
    parts = np.array_split(pcm.decode(sys.stdin.buffer.read(), "pcm_s16le"), 100)
    speech = np.concatenate([resample(part) for part in parts])
    key = os.environ.get("MEANVC_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with httpx.AsyncClient(base_url=url, headers=headers) as http:
        while True:
            try:
                await one_call(http, query, speech, mean_seconds * random.uniform(0.5, 1.5))
                report("call", None)
            except* (httpx.HTTPError, TimeoutError) as errors:
                reply = getattr(error := errors.exceptions[0], "response", None)
                report("call", None, f"HTTP {reply.status_code}" if reply else type(error).__name__)
                await asyncio.sleep(1)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2]), float(sys.argv[3])))
