"""Half an hour of churn at 80% of capacity, with keys and Redis, to see whether anything grows."""

import os
import secrets
import time
from unittest.mock import patch

from benchmarks.live import delays, locust
from benchmarks.measures import Bench, gateway_and_worker, megabytes
from tests.harness import RedisServer, Server, eventually

SHARE_OF_CAPACITY, CALL_SECONDS, UPLOADERS = 0.8, 10, 2
PARTS = {"first tenth": 0.1, "middle": 0.8, "last tenth": 0.1}


def soak(bench: Bench):
    """Calls last about 10 s. Someone enrols, deletes and converts a file every 5 s."""
    key = secrets.token_hex()
    with (
        RedisServer(bench.scratch) as redis,
        Server(bench.scratch, redis_url=redis.url, api_keys=key) as server,
        patch.dict(os.environ, MEANVC_API_KEY=key),
    ):
        callers = round(SHARE_OF_CAPACITY * server.metric("capacity_streams"))
        yield f"Soak of {callers} callers, at start", _holdings(server)
        for part, share in PARTS.items():
            seconds = round(60 * bench.soak_minutes * share)
            options = "-u", callers + UPLOADERS, "-r", 20, "-t", seconds
            with locust(bench, server, *options, "--call-seconds", CALL_SECONDS) as rows:
                time.sleep(seconds - 1)
                loaded = _holdings(server)
            eventually(lambda: not server.metric("open_streams"))
            yield f"  {part}: delay", delays(rows)
            yield "    under load", loaded
            yield "    at rest", _holdings(server)
        yield "  streams and files", len(server.logged("usage"))
        yield "  worker restarts", round(server.metric("worker_restarts_total"))


def _holdings(server: Server) -> str:
    return "; ".join(
        f"{name} {megabytes(it):.0f} MB, {it.num_fds()} descriptors, {it.num_threads()} threads"
        for name, it in zip(("gateway", "worker"), gateway_and_worker(server), strict=True)
    )
