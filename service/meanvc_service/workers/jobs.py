"""Background work with one result: an enrolment, or a segment of a file."""

import asyncio
import time

import numpy as np

from meanvc_core.errors import BadReferenceError
from meanvc_core.runtime.enrolment import Enrolment, Reference
from meanvc_core.units import Samples
from meanvc_service.problems import UnavailableError
from meanvc_service.workers import wire
from meanvc_service.workers.worker import Answer, Worker

# Enough to keep a worker fed, yet little for live audio to queue behind on the socket.
STEPS_AHEAD = 3


class Job:
    def __init__(self, worker: Worker, key: int) -> None:
        self._worker, self._key = worker, key
        self._answers: asyncio.Queue[Answer | None] = asyncio.Queue()
        self._lost = False

    def on_reply(self, reply: Answer) -> None:
        self._answers.put_nowait(reply)

    def on_restart(self) -> None:
        self._lost = True
        self._answers.put_nowait(None)

    async def enrol(self, model: str, reference: Reference, judge: bool) -> Enrolment:
        self._worker.send(wire.Enrol(self._key, model, reference, judge))
        answer = await self._next_answer()
        if isinstance(answer, wire.Rejected):
            raise BadReferenceError(answer.reason)
        assert isinstance(answer, wire.Enrolled)
        return Enrolment(answer.timbre, answer.speech_seconds)

    async def convert(self, setup: wire.Setup, chunks: Samples) -> Samples:
        self._worker.send(wire.Open(self._key, setup))
        converted, sent, received = np.empty_like(chunks), 0, 0
        step = setup.profile.bulk_samples
        while received < len(chunks):
            while sent < min(len(chunks), received + STEPS_AHEAD * step):
                piece = chunks[sent : sent + step]
                self._worker.send(wire.Convert(self._key, piece.tobytes(), time.monotonic(), None))
                sent += len(piece)
            answer = await self._next_answer()
            assert isinstance(answer, np.ndarray)
            converted[received : received + len(answer)] = answer
            received += len(answer)
        return converted

    async def _next_answer(self) -> Answer | None:
        answer = await self._answers.get()
        if self._lost:
            raise UnavailableError("A worker failed during this request. Try again.")
        return answer
