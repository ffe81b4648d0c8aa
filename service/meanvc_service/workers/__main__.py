"""A worker process. Its standard input is the socket to its gateway, and it ends when that does."""

import ctypes
import gc
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from meanvc_core.runtime.engine import Engine
from meanvc_service.workers import wire
from meanvc_service.workers.scheduler import Scheduler

READ_BYTES, BACKLOG_BYTES = 1 << 18, 1 << 16
REFILL_SECONDS = 0.001
PR_SET_PDEATHSIG = 1


def serve(link: socket.socket) -> None:
    unpacker = wire.Unpacker[wire.Start | wire.Ping | wire.Command]()
    scheduler, wait = None, None
    while True:
        if select.select([link], [], [], wait)[0]:
            if not (data := link.recv(READ_BYTES)):
                return
            for message in unpacker.feed(data):
                if isinstance(message, wire.Start):
                    scheduler = _start(link, message)
                elif isinstance(message, wire.Ping):
                    link.sendall(wire.pack(wire.Warm()))
                elif scheduler:
                    scheduler.accept(message)
            if len(data) > BACKLOG_BYTES:
                wait = REFILL_SECONDS  # live audio may be stuck behind this, so read on first
                continue
        wait = scheduler.work() if scheduler else None


def _start(link: socket.socket, start: wire.Start) -> Scheduler:
    def reply(message: wire.Reply) -> None:
        link.sendall(wire.pack(message))

    engines = {name: Engine(model, start.slot_counts[name]) for name, model in start.models.items()}
    for engine in engines.values():
        engine.warm_up()
    gc.freeze()  # a full collection of everything loaded so far would hold up a step
    reply(wire.Warm())
    return Scheduler(engines, start.batch_limits, reply, time.monotonic)


if __name__ == "__main__":
    if sys.platform == "linux":  # a hung worker would not notice its socket closing
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    with socket.socket(fileno=sys.stdin.fileno()) as gateway, suppress(ConnectionError):
        serve(gateway)
