"""The gateway's handle on one worker process, which it replaces if it dies or hangs."""

import asyncio
import logging
import os
import socket
import sys
from contextlib import ExitStack, suppress
from typing import Protocol, TypeAlias

import numpy as np

from meanvc_core.units import SAMPLE_RATE, Samples
from meanvc_service.metrics import Metrics
from meanvc_service.problems import UnavailableError
from meanvc_service.workers import wire

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
# Counted, not timed, so that a pause of the whole machine is not taken for a hung worker.
PING_SECONDS, HUNG_AFTER_PINGS, HUNG_STARTING_AFTER_PINGS = 0.1, 9, 1200
# Huge pages would put the whole of each state table in memory for the first stream.
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "NUMPY_MADVISE_HUGEPAGE": "0"}

Answer: TypeAlias = Samples | wire.Skipped | wire.Enrolled | wire.Rejected


class Listener(Protocol):
    """A stream or a job on a worker."""

    def on_reply(self, reply: Answer) -> None:
        """Converted samples come in order, in pieces of any number of chunks."""

    def on_restart(self) -> None:
        """All that was sent is lost. What is sent from now on goes to a new process."""


class Worker(asyncio.Protocol):
    def __init__(self, start: wire.Start, metrics: Metrics) -> None:
        self.listeners: dict[int, Listener] = {}
        self.warm = asyncio.Event()
        self.stream_load = 0.0
        self.job_count = self._unanswered_pings = 0
        self._start, self._metrics = start, metrics
        self._transport: asyncio.WriteTransport | None = None
        self._unpacker = wire.Unpacker[wire.Reply]()

    def send(self, command: wire.Start | wire.Ping | wire.Command) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(wire.pack(command))

    def release(self, key: int) -> None:
        del self.listeners[key]
        self.send(wire.Close(key))

    async def run(self) -> None:
        """Keep a process running until cancelled. Fails if the first one cannot start."""
        status = await self._run_process()
        if not self.warm.is_set():
            raise UnavailableError(f"A worker could not start (exit status {status}).")
        while True:
            log.error("A worker ended with exit status %s. Starting another.", status)
            self._metrics.worker_restarts.inc()
            if not self.warm.is_set():
                await asyncio.sleep(RETRY_SECONDS)
            self.warm.clear()
            try:
                status = await self._run_process()
            except OSError as error:  # out of memory or descriptors, which may pass
                log.error("A worker could not be started: %s", error)

    async def _run_process(self) -> int:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __package__),
                stdin=theirs.fileno(),
                env=os.environ | ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is for the gateway, which drains first
            )
            on_failure.pop_all()
        try:
            loop = asyncio.get_running_loop()
            self._transport, _ = await loop.create_unix_connection(lambda: self, sock=ours)
            self._unpacker = wire.Unpacker()
            self.send(self._start)
            for listener in list(self.listeners.values()):
                listener.on_restart()
            await self._watch(process)
        finally:
            if self._transport:
                self._transport.abort()
            with suppress(ProcessLookupError):
                process.kill()
            status = await process.wait()
        return status

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        """Returns when the process has ended or hung."""
        self._unanswered_pings = 0
        while process.returncode is None:
            warm = self.warm.is_set()
            if self._unanswered_pings >= (HUNG_AFTER_PINGS if warm else HUNG_STARTING_AFTER_PINGS):
                break
            if warm:
                self.send(wire.Ping())
            self._unanswered_pings += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), PING_SECONDS)

    def data_received(self, data: bytes) -> None:
        self._unanswered_pings = 0
        for reply in self._unpacker.feed(data):
            if isinstance(reply, wire.Converted):
                for key, chunks in reply.chunks.items():
                    if listener := self.listeners.get(key):
                        listener.on_reply(np.frombuffer(chunks, np.float32))
                if reply.live:
                    self._record(reply)
            elif isinstance(reply, wire.Warm):
                self.warm.set()
            elif listener := self.listeners.get(reply.key):
                listener.on_reply(reply)

    def _record(self, step: wire.Converted) -> None:
        audio_seconds = len(next(iter(step.chunks.values()))) / wire.SAMPLE_BYTES / SAMPLE_RATE
        self._metrics.queue_wait.observe(step.waited_seconds)
        self._metrics.step_time.observe(step.step_seconds)
        self._metrics.real_time_factor.observe(step.step_seconds / audio_seconds)
        self._metrics.batch_size.observe(len(step.chunks))
