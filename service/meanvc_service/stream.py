"""One caller's conversion, whatever transport carries it."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meanvc_core.audio.utterance import Utterance, delay_samples
from meanvc_core.runtime.timbre import Timbre
from meanvc_core.units import SAMPLE_RATE, TOKEN_SAMPLES, Samples
from meanvc_service.messages import Done, Flushed, FlushId, Gap, Message, Ready
from meanvc_service.metrics import Metrics
from meanvc_service.pacing import Pacer
from meanvc_service.workers import wire
from meanvc_service.workers.worker import Answer, Worker

PIECE_SECONDS = 0.24  # long messages are worked through in pieces, so they hold up nobody
# A sender waits once this much is unanswered or unread. Other things count as audio of their size.
MAX_BACKLOG_SAMPLES = 4 * SAMPLE_RATE
MESSAGE_BACKLOG, RETUNE_BACKLOG = TOKEN_SAMPLES, SAMPLE_RATE // 2


@dataclass(slots=True)
class _Piece:
    """Chunks that are at the worker."""

    utterance: Utterance
    samples: int
    arrived: float
    live: bool
    backlog: int


class _Output(NamedTuple):
    item: Samples | Message
    backlog: int
    live_since: float | None = None


class Stream:
    """One task feeds it, and another takes its output. All that it returns comes from the model
    or is silence: the caller's own samples are never kept.
    """

    def __init__(
        self,
        worker: Worker,
        key: int,
        setup: wire.Setup,
        rate: int,
        max_delay_seconds: float,
        metrics: Metrics,
    ) -> None:
        self.model, self.profile, self.statistics = setup.model, setup.profile, Done()
        self.lag_samples = delay_samples(setup.profile, rate) - setup.profile.chunk_samples
        self._worker, self._key, self._setup, self._metrics = worker, key, setup, metrics
        self._rate, self._retuned = rate, False
        self._utterance = Utterance(setup.profile, rate)
        self._pacer = Pacer(max_delay_seconds, time.monotonic())
        self._pending: deque[_Piece | Message] = deque()
        self._outputs: deque[_Output] = deque()
        self._backlog = self._background_pieces = self._collected = 0
        self._longest_latency, self._gap_end = 0.0, -1
        self._first_arrival: float | None = None
        self._has_output, self._has_room = asyncio.Event(), asyncio.Event()
        worker.listeners[key] = self
        worker.send(wire.Open(key, setup))

    def ready(self, stream_id: str, voice: str, encoding: str) -> Ready:
        return Ready(
            stream_id=stream_id,
            voice=voice,
            model=self.model,
            profile=self.profile.name,
            sample_rate=self._rate,
            encoding=encoding,
            chunk_ms=self.profile.chunk_ms,
            delay_ms=self.profile.chunk_ms + 1000 * self.lag_samples / SAMPLE_RATE,
        )

    @property
    def seconds_converted_and_skipped(self) -> tuple[float, float]:
        skipped = self.statistics.gap_samples
        return (self._collected - skipped) / self._rate, skipped / self._rate

    def close(self) -> None:
        self._worker.release(self._key)

    async def push(self, samples: Samples) -> None:
        """Take mono samples at the stream's rate. Waits while the backlog is full."""
        size = round(PIECE_SECONDS * self._rate)
        for start in range(0, len(samples), size):
            if start:
                await asyncio.sleep(0)
            if self._backlog >= MAX_BACKLOG_SAMPLES:
                await self._wait_for_room()
            self._first_arrival = self._first_arrival or time.monotonic()
            self._submit(self._utterance.feed(samples[start : start + size]))

    def retune(self, timbre: Timbre | None, semitones: float | None) -> None:
        """Change the voice, the pitch or both, from the next chunk on."""
        self._setup = self._setup._replace(
            timbre=timbre or self._setup.timbre,
            semitones=self._setup.semitones if semitones is None else semitones,
        )
        self._retuned |= timbre is not None or semitones is not None

    async def flush(self, flush_id: FlushId) -> None:
        await self._end_utterance(Flushed(id=flush_id))

    async def finish(self) -> None:
        await self._end_utterance(self.statistics)

    def announce(self, message: Message) -> None:
        """Tell the caller something, ahead of the audio that is still being converted."""
        self._emit(_Output(message, backlog=0))

    async def next_output(self) -> Samples | Message:
        """Converted samples at the stream's rate, or a message. The last is `Done`."""
        while not self._outputs:
            self._has_output.clear()
            await self._has_output.wait()
        item, backlog, live_since = self._outputs.popleft()
        self._free(backlog)
        if live_since is not None:
            latency = time.monotonic() - live_since
            self._metrics.chunk_latency.observe(latency)
            self._longest_latency = max(self._longest_latency, latency)
        elif item is self.statistics:
            self.statistics.samples = self._collected
            self.statistics.max_latency_ms = round(1000 * self._longest_latency, 1)
        return item

    def on_reply(self, reply: Answer) -> None:
        if isinstance(reply, np.ndarray):
            self._answer(reply, skipped=False)
        elif isinstance(reply, wire.Skipped):
            self._answer(np.zeros(reply.samples, np.float32), skipped=True)

    def on_restart(self) -> None:
        lost = sum(piece.samples for piece in self._pending if isinstance(piece, _Piece))
        self.on_reply(wire.Skipped(self._key, lost))
        self._worker.send(wire.Open(self._key, self._setup))

    async def _end_utterance(self, notice: Message) -> None:
        await self._wait_for_room()
        self._submit(self._utterance.end())
        self._utterance = Utterance(self.profile, self._rate)
        self._backlog += MESSAGE_BACKLOG
        self._pending.append(notice)
        self._pass_notices()

    def _submit(self, chunks: Samples) -> None:
        if not len(chunks):
            return
        now, backlog = time.monotonic(), len(chunks)
        if self._retuned:
            self._worker.send(wire.Retune(self._key, self._setup.timbre, self._setup.semitones))
            self._retuned, backlog = False, backlog + RETUNE_BACKLOG
        # Audio behind background audio cannot be on time, and must not be skipped for that.
        behind = self._background_pieces > 0
        deadline = None if behind else self._pacer.deadline(len(chunks) / SAMPLE_RATE, now)
        self._worker.send(wire.Convert(self._key, chunks.tobytes(), now, deadline))
        live = deadline is not None
        self._pending.append(_Piece(self._utterance, len(chunks), now, live, backlog))
        self._background_pieces += not live
        self._backlog += backlog

    def _answer(self, converted: Samples, skipped: bool) -> None:
        gap = None
        while len(converted):
            piece = self._pending[0]
            assert isinstance(piece, _Piece)
            part, converted = converted[: piece.samples], converted[piece.samples :]
            samples = piece.utterance.collect(part)
            if skipped and len(samples):
                gap, samples = self._widen(gap, len(samples)), np.zeros_like(samples)
            piece.samples -= len(part)
            if not piece.samples:
                self._pending.popleft()
                self._background_pieces -= not piece.live
            self._emit_audio(samples, piece)
            self._pass_notices()

    def _widen(self, gap: Gap | None, samples: int) -> Gap:
        """One message covers all that a reply skipped, and goes out before that silence."""
        if gap is None:
            self.announce(gap := Gap(offset=self._collected, samples=0))
        if self._gap_end != self._collected:
            self.statistics.gaps += 1
            self._metrics.gaps.inc()
        self._gap_end = self._collected + samples
        gap.samples += samples
        self.statistics.gap_samples += samples
        return gap

    def _emit_audio(self, samples: Samples, piece: _Piece) -> None:
        backlog = 0 if piece.samples else piece.backlog
        if not len(samples):
            return self._free(backlog)
        if not self._collected and self._first_arrival:
            self._metrics.first_audio.observe(time.monotonic() - self._first_arrival)
        self._collected += len(samples)
        return self._emit(_Output(samples, backlog, piece.arrived if piece.live else None))

    def _pass_notices(self) -> None:
        while self._pending and not isinstance(notice := self._pending[0], _Piece):
            self._pending.popleft()
            self._emit(_Output(notice, MESSAGE_BACKLOG))

    def _emit(self, output: _Output) -> None:
        self._outputs.append(output)
        self._has_output.set()

    def _free(self, backlog: int) -> None:
        self._backlog -= backlog
        self._has_room.set()

    async def _wait_for_room(self) -> None:
        while self._backlog >= MAX_BACKLOG_SAMPLES:
            self._has_room.clear()
            await self._has_room.wait()
