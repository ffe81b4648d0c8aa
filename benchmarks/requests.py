"""Start-up, REST and the command line."""

import asyncio
import os
import subprocess
import time
from contextlib import aclosing
from functools import partial

import psutil

from benchmarks.measures import (
    Bench,
    gateway_and_worker,
    megabytes,
    memory,
    peak_megabytes,
    seconds_for,
)
from meanvc_service.voices.redis import RedisStore
from meanvc_service.voices.sqlite import SqliteStore
from meanvc_service.voices.store import Source, Voice
from tests.harness import MEANVC, RedisServer, Server

HOUR = 3600


def start(bench: Bench):
    for kind in ("First", "Warm"):
        started = time.perf_counter()
        with Server(bench.scratch, cache_dir=bench.scratch / "cache") as server:
            yield f"{kind} start", f"{time.perf_counter() - started:.1f} s"
            yield "  memory", memory(map(megabytes, gateway_and_worker(server)))


def enrolment(bench: Bench):
    with Server(bench.scratch) as server:
        for seconds in (4, 10, 60):
            data = bench.file(seconds).read_bytes()
            taken = seconds_for(lambda data=data: server.enrol(data).raise_for_status(), 9)
            yield f"Enrol {seconds} s", f"{1000 * taken:.0f} ms"


def files(bench: Bench):
    short, long = bench.file(5), bench.file(HOUR)
    with Server(bench.scratch) as server:

        def post(path):
            with path.open("rb") as file:
                server.convert(file).raise_for_status()

        yield "POST /v1/convert, 5 s", f"{1000 * seconds_for(partial(post, short), 9):.0f} ms"
        with peak_megabytes(gateway_and_worker(server)) as peaks:
            taken = seconds_for(partial(post, long))
        yield "POST /v1/convert, 1 h", f"{taken:.1f} s, {HOUR / taken:.0f} times real time"
        yield "  peak memory", memory(peaks)

    cores = sorted(os.sched_getaffinity(0))
    for path, seconds, allowed in ((short, 5, cores), (long, HOUR, cores[:1]), (long, HOUR, cores)):
        command = [*MEANVC, "convert", path, "--voice", "lark", "-o", bench.scratch / "out.wav"]
        confine = partial(os.sched_setaffinity, 0, allowed)
        process = psutil.Popen(command, preexec_fn=confine, stderr=subprocess.DEVNULL)
        with peak_megabytes([process]) as peaks:
            taken = seconds_for(process.wait)
        assert process.wait() == 0
        figures = f"{taken:.1f} s, {seconds / taken:.0f} times real time, {peaks[0]:.0f} MB"
        yield f"meanvc convert, {seconds} s, cores: {len(allowed)}", figures


def listing(bench: Bench):
    async def fill(opening, numbers):
        async with aclosing(await opening) as store:
            for number in numbers:
                voice = Voice(voice_id=f"v{number:08}", name="Voice")
                await store.add("default", voice, Source(b"a"), {}, most=10**6)

    def every_page(server):
        query = {"limit": 500}
        while query.get("after", True):
            query["after"] = server.http.get("/v1/voices", params=query).json()["next"]

    with RedisServer(bench.scratch) as redis:
        for name, settings, opener in (
            ("SQLite", {}, partial(SqliteStore.open, bench.scratch / "data")),
            ("Redis", {"redis_url": redis.url}, partial(RedisStore.open, redis.url)),
        ):
            with Server(bench.scratch, **settings) as server:
                for numbers in (range(10), range(10, 10_000)):
                    asyncio.run(fill(opener(), numbers))
                    first = seconds_for(partial(server.http.get, "/v1/voices"), 9)
                    whole = seconds_for(partial(every_page, server), 3)
                    figures = f"first page {1000 * first:.1f} ms, all {1000 * whole:.0f} ms"
                    yield f"List {numbers.stop} voices, {name}", figures
