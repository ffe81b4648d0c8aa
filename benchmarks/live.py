"""Streams. Paced callers come from the Locust suite, on the same cores as the service."""

import asyncio
import csv
import itertools
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from websockets.asyncio.client import connect

from benchmarks.measures import Bench, gateway_and_worker, megabytes, memory, seconds_for
from benchmarks.plot import plot_delay
from meanvc_core.audio import pcm
from tests.harness import FINISH, Server, pieces, receive
from tests.support import ROOT


@contextmanager
def locust(bench: Bench, server: Server, *arguments, files=("locustfile.py",)):
    """Yields a dictionary, which holds Locust's figures by name once the run has ended."""
    paths = ",".join(str(ROOT / "loadtest" / file) for file in files)
    command = [sys.executable, "-m", "locust", "-f", paths, "--headless"]
    command += ["-H", server.url, "--speech", bench.speech_folder, "--csv", bench.scratch / "run"]
    rows = {}
    with subprocess.Popen(
        [*command, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ):
        yield rows
    with (bench.scratch / "run_stats.csv").open() as file:
        rows |= {row["Name"]: row for row in csv.DictReader(file) if int(row["Request Count"])}


def delays(rows) -> str:
    delay, failures = rows["delay"], rows["Aggregated"]["Failure Count"]
    return (
        f"p50 {delay['50%']} ms, p99 {delay['99%']} ms, max {delay['100%']} ms, {failures} failures"
    )


def first_audio(bench: Bench):
    with Server(bench.scratch) as server:
        voice = server.enrol(bench.file(10).read_bytes()).json()["voice_id"]

        def call():
            with server.connect(voice=voice) as connection:
                connection.send(bytes(1280))
                receive(connection)
                assert isinstance(receive(connection), bytes)

        yield "Connect, send 40 ms, get audio, close", f"{1000 * seconds_for(call, 25):.1f} ms"


def one_stream(bench: Bench):
    with Server(bench.scratch) as server:
        for profile, rate in (("fast", 16000), ("fast", 8000), ("fast", 48000), ("relaxed", 16000)):
            options = "--stream-profile", profile, "--sample-rate", rate
            with locust(bench, server, "-u", 1, "-t", 30, *options, "Caller") as rows:
                pass
            yield f"Delay of one {profile} stream at {rate} Hz", delays(rows)


def forty_streams(bench: Bench):
    """In the first run, someone enrols and someone converts a file every five seconds."""
    for rate, seconds, users in ((16000, 300, ["-u42"]), (48000, 30, ["-u40", "Caller"])):
        with Server(bench.scratch, max_streams=80) as server:
            processes = gateway_and_worker(server)
            idle = sum(map(megabytes, processes))
            options = "-r", 10, "-t", seconds, "--sample-rate", rate, *users
            with locust(bench, server, *options) as rows, server.connect() as pinger:
                time.sleep(10)
                [process.cpu_percent() for process in processes]
                pings = []
                for _ in range(2 * (seconds - 20)):
                    pinger.send('{"type": "keepalive"}')
                    pings.append(1000 * seconds_for(lambda: pinger.ping().wait()))
                    time.sleep(0.5)
                gateway, worker = (process.cpu_percent() / 40 for process in processes)
                loaded = list(map(megabytes, processes))
            yield f"Delay of 40 streams at {rate} Hz for {seconds} s", delays(rows)
            yield "  share of a core a stream", f"gateway {gateway:.2f}%, worker {worker:.2f}%"
            yield "  memory", memory(loaded)
            yield "  ping", f"p99 {np.percentile(pings, 99):.1f} ms, max {max(pings):.1f} ms"
            if enrolments := rows.get("/v1/voices"):
                yield "  enrol 10 s", f"p50 {enrolments['50%']} ms"
            else:
                yield "  memory a stream", f"{(sum(loaded) - idle) / 40:.2f} MB"


def knee(bench: Bench):
    """Add callers, past the usual capacity, until delay breaks. Redraws the plot in the docs."""
    table = bench.scratch / "steps.csv"
    steps = "--step-seconds", 10, "--steps-csv", table, "--call-seconds", 600, "Caller"
    with Server(bench.scratch) as server:
        capacity = server.metric("capacity_streams")
    with (
        Server(bench.scratch, max_streams=999) as server,
        locust(bench, server, *steps, files=["locustfile.py", "steps.py"]),
    ):
        pass
    rows = np.genfromtxt(table, delimiter=",", names=True)
    for users, p50, p99, failures in rows:
        yield (
            f"Delay of {users:.0f} streams",
            f"p50 {p50:.0f} ms, p99 {p99:.0f} ms, {failures:.0f} failures",
        )
    plot_delay(rows, capacity, ROOT / "docs/delay.svg")


def stall(bench: Bench):
    """Hang the worker under 40 streams, and watch one more."""
    messages = pieces(pcm.encode(bench.clip(8), "pcm_s16le"), 640)

    async def watch(server, worker):
        loop, received, last_late = asyncio.get_running_loop(), 0, 0
        async with connect(f"ws{server.url.removeprefix('http')}/v1/stream?voice=lark") as socket:
            started = loop.time()
            loop.call_at(started + 2, worker.suspend)
            for index, message in enumerate([*messages, FINISH], 1):
                loop.call_at(started + index / 50, loop.create_task, socket.send(message))
            async for message in socket:
                if isinstance(message, bytes):
                    if loop.time() - started - received / 32000 > 0.07:
                        last_late = loop.time() - started
                    received += len(message)
        return f"{last_late - 2:.2f} s, gaps: {json.loads(message)['gaps']}"

    with Server(bench.scratch) as server, locust(bench, server, "-u40", "-r40", "-t20", "Caller"):
        time.sleep(6)
        yield "Back under 70 ms after a worker hangs", asyncio.run(watch(server, server.workers[0]))


def bursts(bench: Bench):
    """Forty callers each send a second and a half at once, again and again, beside a live one."""
    data = pcm.encode(bench.clip(1.5), "pcm_s16le")
    with Server(bench.scratch) as server, ThreadPoolExecutor(40) as threads:
        with locust(bench, server, "-u1", "-t12", "Caller") as rows:
            time.sleep(3)
            calls = [call for _ in range(8) for call in threads.map(server.stream, [data] * 40)]
        gaps = sum(call.messages[-1]["gaps"] for call in calls)
        yield "Delay of a live neighbour of 40 bursts", delays(rows)
        yield "  gaps in the bursts", f"{gaps} in {len(calls)}"


def long_stream(bench: Bench):
    """An hour of audio at full speed, beside a live caller."""
    minute = pieces(pcm.encode(bench.clip(60), "pcm_s16le"), 32000)

    async def run(server):
        async def send():
            for message in itertools.chain(*[minute] * 60, [FINISH]):
                await socket.send(message)

        processes, received, marks = gateway_and_worker(server), 0, []
        url = f"ws{server.url.removeprefix('http')}/v1/stream?voice=lark"
        async with connect(url, ping_interval=None) as socket, asyncio.TaskGroup() as tasks:
            tasks.create_task(send())
            async for message in socket:
                received += len(message) if isinstance(message, bytes) else 0
                if received >= (len(marks) + 1) * 60 * 32000:
                    marks.append(memory(map(megabytes, processes)))
        return marks

    with Server(bench.scratch) as server:
        with locust(bench, server, "-u1", "-t40", "Caller") as rows:
            time.sleep(2)
            marks = asyncio.run(run(server))
        yield "Memory after one minute of a stream", marks[0]
        yield "  after sixty", marks[59]
        yield "  delay of a live neighbour", delays(rows)
