"""Chooses a worker's next step: live streams in batches first, background work in between."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from meanvc_core.errors import BadReferenceError
from meanvc_core.runtime.bundle import BULK_STEP_SAMPLES
from meanvc_core.runtime.engine import Engine
from meanvc_core.runtime.enrolment import Enrolling
from meanvc_core.runtime.pipeline import Slot
from meanvc_core.units import TOKEN_SAMPLES
from meanvc_service.workers import wire
from meanvc_service.workers.capacity import Kind

MAX_BATCH = 64
SHORT_STEP_SAMPLES = 12 * TOKEN_SAMPLES  # delays a live stream by about 3 ms
# Small steps spend most of their time on reading weights, so a busy worker lets a batch gather.
GATHER_SECONDS_PER_STREAM, MAX_GATHER_SECONDS = 0.0002, 0.005
BACKGROUND_PATIENCE_SECONDS = 0.05  # background work gets a step at least this often
LIVE_FOR_SECONDS = 1  # after its last live audio, a stream is expected to send more


@dataclass(eq=False)
class _Stream:
    key: int
    kind: Kind
    engine: Engine
    slot: Slot
    chunk_seconds: float
    queue: deque[wire.Convert | wire.Retune] = field(default_factory=deque)

    @property
    def head(self) -> wire.Convert:
        assert isinstance(self.queue[0], wire.Convert)
        return self.queue[0]

    @property
    def due(self) -> float:
        """When the audio at its head is a whole chunk late."""
        return self.head.arrived + self.chunk_seconds

    def step_samples(self, most: int) -> int:
        """Whole chunks. An engine that gains nothing from long steps takes one at a time."""
        return self.slot.profile.whole_chunks(most if self.engine.gains_from_long_steps else 0)

    def available(self, most: int) -> int:
        """Samples, up to `most`, that can go into one step: alike, and in the same voice."""
        samples, live = 0, self.head.deadline is not None
        for item in self.queue:
            if isinstance(item, wire.Retune) or (item.deadline is not None) != live:
                break
            if (samples := samples + len(item.chunks) // wire.SAMPLE_BYTES) >= most:
                return most
        return samples

    def take(self, samples: int) -> bytes:
        taken, size = b"", samples * wire.SAMPLE_BYTES
        while wanted := size - len(taken):
            head = self.head
            taken += head.chunks[:wanted]
            if len(head.chunks) > wanted:
                self.queue[0] = head._replace(chunks=head.chunks[wanted:])
            else:
                self.queue.popleft()
        return taken


class Scheduler:
    def __init__(
        self,
        engines: Mapping[str, Engine],
        batch_limits: Mapping[Kind, int],
        reply: Callable[[wire.Reply], None],
        clock: Callable[[], float],
    ) -> None:
        self._engines, self._batch_limits = engines, batch_limits
        self._reply, self._clock = reply, clock
        self._streams: dict[int, _Stream] = {}
        # Those with work to do, longest waiting first.
        self._live: dict[int, _Stream] = {}
        self._background: dict[int, _Stream | Enrolling] = {}
        self._last_live: dict[int, float] = {}  # least recent first
        self._last_background = 0.0

    def accept(self, command: wire.Command) -> None:
        key = command.key
        match command:
            case wire.Convert() | wire.Retune():
                self._streams[key].queue.append(command)
                self._enqueue(self._streams[key])
            case wire.Open(_, setup):
                engine = self._engines[setup.model]
                slot = engine.open(setup.timbre, setup.profile, setup.semitones, setup.seed)
                self._streams[key] = _Stream(
                    key, setup.kind, engine, slot, setup.profile.chunk_ms / 1000
                )
            case wire.Enrol(_, model, reference, judge):
                self._background[key] = self._engines[model].enrol(reference, judge)
            case wire.Close():
                self._live.pop(key, None)
                self._last_live.pop(key, None)
                job = self._background.pop(key, None)
                if stream := self._streams.pop(key, None):
                    stream.engine.close(stream.slot)
                elif job and not isinstance(job, _Stream):
                    job.close()

    def work(self) -> float | None:
        """Run at most one step. Returns the seconds until more is due, or None if nothing is."""
        now = self._clock()
        self._skip_late_audio(now)
        gather = self._gather_seconds(now)
        starved = now - self._last_background > BACKGROUND_PATIENCE_SECONDS
        if self._background and (gather is None or gather > 0 or starved):
            self._background_step()
            self._last_background = self._clock()
        elif gather == 0:
            self._live_step(now)
        else:
            self._last_background = now
            return gather
        return 0

    def _gather_seconds(self, now: float) -> float | None:
        """How much longer to wait for more live streams. A lone stream never waits."""
        while self._last_live:
            key, heard = next(iter(self._last_live.items()))
            if now - heard < LIVE_FOR_SECONDS:
                break
            del self._last_live[key]
        if not self._live:
            return None
        if len(self._live) >= min(len(self._last_live), MAX_BATCH):
            return 0
        patience = min(GATHER_SECONDS_PER_STREAM * len(self._last_live), MAX_GATHER_SECONDS)
        return max(min(s.head.arrived for s in self._live.values()) + patience - now, 0)

    def _live_step(self, now: float) -> None:
        first = min(self._live.values(), key=lambda stream: stream.due)
        batch = [s for s in self._live.values() if s.kind == first.kind][: self._batch_limit(first)]
        for stream in batch:
            del self._live[stream.key]
            self._last_live.pop(stream.key, None)
            self._last_live[stream.key] = now
        most = SHORT_STEP_SAMPLES * 2 // len(batch)  # a burst must not make the step long
        self._step(batch, first.step_samples(most))

    def _batch_limit(self, stream: _Stream) -> int:
        """A heavy model's step must not use up the time of streams with shorter chunks."""
        if limit := self._batch_limits.get(stream.kind):
            chunks = (self._streams[key].slot.profile.chunk_samples for key in self._last_live)
            if any(chunk < stream.slot.profile.chunk_samples for chunk in chunks):
                return limit
        return MAX_BATCH

    def _background_step(self) -> None:
        key = next(iter(self._background))
        job = self._background.pop(key)
        if isinstance(job, _Stream):
            most = SHORT_STEP_SAMPLES if self._last_live or self._live else BULK_STEP_SAMPLES
            return self._step([job], job.step_samples(most))
        try:
            next(job)
            self._background[key] = job
        except StopIteration as done:
            self._reply(wire.Enrolled(key, *done.value))
        except BadReferenceError as error:
            self._reply(wire.Rejected(key, str(error)))
        return None

    def _step(self, batch: list[_Stream], most_samples: int) -> None:
        started, live = self._clock(), batch[0].head.deadline is not None
        waited = started - min(stream.head.arrived for stream in batch)
        samples = min(stream.available(most_samples) for stream in batch)
        audio = np.frombuffer(b"".join([stream.take(samples) for stream in batch]), np.float32)
        converted = batch[0].engine.step([s.slot for s in batch], audio.reshape(len(batch), -1))
        chunks = {stream.key: row.tobytes() for stream, row in zip(batch, converted, strict=True)}
        self._reply(wire.Converted(chunks, live, waited, self._clock() - started))
        for stream in batch:
            self._enqueue(stream)

    def _skip_late_audio(self, now: float) -> None:
        """All of a late stream's live audio goes: one clean gap, not a stutter on the edge."""
        for stream in [s for s in self._live.values() if (s.head.deadline or now) < now]:
            del self._live[stream.key]
            skipped = 0
            while self._settle(stream) and stream.head.deadline is not None:
                skipped += len(stream.head.chunks) // wire.SAMPLE_BYTES
                stream.queue.popleft()
            stream.engine.restart(stream.slot)
            self._reply(wire.Skipped(stream.key, skipped))
            self._enqueue(stream)

    def _enqueue(self, stream: _Stream) -> None:
        if self._settle(stream):
            if stream.head.deadline is None:
                self._background[stream.key] = stream
            else:
                self._live[stream.key] = stream

    def _settle(self, stream: _Stream) -> bool:
        """Apply the changes of voice whose turn has come. True if audio is next."""
        while stream.queue and isinstance(change := stream.queue[0], wire.Retune):
            stream.engine.set_voice(stream.slot, change.timbre, change.semitones)
            stream.queue.popleft()
        return bool(stream.queue)
