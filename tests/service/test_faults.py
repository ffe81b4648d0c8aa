"""Workers, gateways, disks and Redis fail, as real processes."""

import itertools
import json
import resource
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import psutil
import pytest
import redis
from websockets.sync.client import connect

from meanvc_client import Client, LiveStream, ServiceError
from meanvc_core.audio import pcm
from tests.harness import (
    FINISH,
    MEANVC,
    eventually,
    free_port,
    pieces,
    read_to_end,
    receive,
    speak,
)
from tests.support import ROOT, lag_ms, require, resampled, saved


@pytest.fixture(scope="module")
def clip(speech):
    return saved(speech[:80000])


def enrolled(server):
    voices = server.http.get("/v1/voices", params={"limit": 500}).json()["voices"]
    return {voice["voice_id"] for voice in voices if not voice["preset"]}


@pytest.mark.parametrize(("fault", "rate"), [("stall", 44100), ("death", 16000), ("hang", 16000)])
def test_a_failing_worker_leaves_a_silent_gap_and_the_stream_stays_aligned(
    start_server, speech, fault, rate
):
    server, source = start_server(workers=1), resampled(speech[:96000], rate)
    messages, (worker,) = pieces(pcm.encode(source, "pcm_s16le"), rate // 25), server.workers
    with server.connect(sample_rate=rate) as connection:
        speak(connection, messages[:25])
        worker.suspend()
        speak(connection, messages[25:45])
        {"stall": worker.resume, "death": worker.kill, "hang": lambda: None}[fault]()
        speak(connection, messages[45:100])
        eventually(lambda: server.http.get("/readyz").is_success)
        speak(connection, [*messages[100:], FINISH])
        call = read_to_end(connection)

    converted, gaps = call.samples(), call.of_type("gap")
    assert len(converted) == len(source)
    assert call.messages[-1]["gap_samples"] == sum(gap["samples"] for gap in gaps) > rate / 4
    assert not any(converted[gap["offset"] :][: gap["samples"]].any() for gap in gaps)
    assert abs(lag_ms(source[3 * rate :], converted[3 * rate :], rate)) <= 6
    assert server.metric("gaps_total") == call.messages[-1]["gaps"] >= 1
    assert server.metric("worker_restarts_total") == (fault != "stall")
    (usage,) = eventually(lambda: server.logged("usage"))
    skipped = call.messages[-1]["gap_samples"] / rate
    assert (usage["seconds"], usage["gap_seconds"]) == pytest.approx(
        (6 - skipped, skipped), abs=1e-3
    )


def test_a_file_outlives_its_worker(start_server, speech):
    server, data = start_server(workers=1), saved(np.tile(speech, 3))
    expected, (worker,) = server.convert(data, seed=1).content, server.workers
    worker.suspend()
    assert server.convert(data, seed=1).content == expected
    assert server.metric("worker_restarts_total") == 1


def test_a_worker_that_cannot_be_started_is_tried_again(start_server):
    server = start_server(workers=1)
    gateway, (worker,) = psutil.Process(server.process.pid), server.workers
    usual = gateway.rlimit(resource.RLIMIT_NOFILE)
    gateway.rlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
    worker.kill()
    eventually(lambda: "could not be started" in server.log.read_text())
    gateway.rlimit(resource.RLIMIT_NOFILE, usual)
    eventually(lambda: server.http.get("/readyz").is_success)
    assert len(server.stream(bytes(640)).data) == 640


def test_a_killed_gateway_leaves_no_worker_and_loses_no_enrolment(backend, start_server, clip):
    server, acknowledged = start_server(workers=2, **backend.settings), []

    def keep_enrolling():
        with suppress(httpx.TransportError):
            while True:
                acknowledged.append(server.enrol(clip).raise_for_status().json()["voice_id"])

    def running(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    workers = server.workers
    with ThreadPoolExecutor() as threads:
        enrollers = [threads.submit(keep_enrolling) for _ in range(3)]
        eventually(lambda: len(acknowledged) >= 8)
        workers[0].suspend()  # one that is hung must go too
        server.process.kill()
    assert [enroller.result() for enroller in enrollers] == [None] * 3
    assert len(workers) == 2
    eventually(lambda: not any(map(running, workers)), 10)
    again = start_server(**backend.settings)
    assert set(acknowledged) <= enrolled(again)
    assert {again.stream(voice=voice).close_code for voice in enrolled(again)} == {1000}


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=700k", "tmpfs", folder])
    require(mount.returncode == 0, "mounting a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_is_an_error_and_harms_nothing(small_disk, start_server, clip, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(small_disk))
    server = start_server(data_dir=small_disk)
    replies = [server.enrol(clip) for _ in range(6)]
    kept = {reply.json()["voice_id"] for reply in replies if reply.status_code == 201}
    assert kept
    # The second is held in memory until its result is written, and the third is not.
    for reply in (replies[-1], server.convert(clip, sample_rate=48000), server.convert(clip * 9)):
        assert (reply.status_code, "disk is full" in reply.json()["detail"]) == (503, True)
    assert server.stream(bytes(640), voice=min(kept)).close_code == 1000
    server.stop()
    subprocess.run(["mount", "-o", "remount,size=9m", small_disk], check=True)
    again = start_server(data_dir=small_disk)
    assert enrolled(again) == kept
    assert again.enrol(clip).status_code == 201


def test_a_full_redis_is_an_error_and_voices_can_still_be_deleted(redis_server, start_server, clip):
    server = start_server(redis_url=redis_server.url)
    location = server.enrol(clip).headers["location"]
    with redis.from_url(redis_server.url) as client:
        client.config_set("maxmemory", 1)
    assert server.enrol(clip).status_code == 503
    assert len(enrolled(server)) == 1
    assert server.http.delete(location).status_code == 204
    assert "fLaC" not in server.log.read_text()
    eventually(lambda: server.metric("store_up") == 0)
    with redis.from_url(redis_server.url) as client:
        client.config_set("maxmemory", 0)
        client.flushall()
    eventually(lambda: server.metric("store_losses_total") == server.metric("store_up") == 1)


def test_an_enrolment_that_redis_does_not_confirm_is_not_repeated(redis_server, start_server, clip):
    server = start_server(redis_url=redis_server.url)
    with redis.from_url(redis_server.url) as admin:
        admin.execute_command("ACL", "SETUSER", "default", "-hset")
    with Client(server.url) as client, pytest.raises(ServiceError, match="did not confirm"):
        client.enrol("Once", clip, consent=True)
    assert server.metric("errors_total", code="unconfirmed") == 1


@pytest.mark.parametrize("fault", ["stopped", "slow"])
def test_streams_and_presets_outlast_redis(redis_server, start_server, clip, fault):
    server = start_server(redis_url=redis_server.url, max_delay_ms=60000)
    voice, other = (server.enrol(clip).json()["voice_id"] for _ in range(2))
    process = psutil.Process(redis_server.process.pid)
    with server.connect(voice=voice) as connection:
        receive(connection)
        redis_server.__exit__() if fault == "stopped" else process.suspend()
        for wanted in (voice, other):
            connection.send(json.dumps({"type": "update", "voice": wanted, "pitch": 1}))
        assert receive(connection)["type"] == "update_failed"
        for reply in (server.http.get(f"/v1/voices/{voice}"), server.enrol(clip)):
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        url = f"ws{server.url.removeprefix('http')}/v1/stream?voice={voice}"
        with suppress(TimeoutError), connect(url, open_timeout=0.2):
            pass  # a client that gives up first leaves no traceback
        assert len(server.stream(bytes(640)).data) == 640
        assert server.convert(clip).status_code == server.http.get("/readyz").status_code == 200
        eventually(lambda: server.metric("store_up") == 0)
        redis_server.__enter__() if fault == "stopped" else process.resume()
        speak(connection, [bytes(640), FINISH])
        assert len(read_to_end(connection).data) == 640
    eventually(lambda: server.metric("store_up"))
    assert enrolled(server) == {voice, other}


@pytest.mark.parametrize(
    ("setting", "bad", "good"),
    [("maxmemory-policy", "allkeys-lru", "noeviction"), ("appendonly", "no", "yes")],
)
def test_a_redis_that_would_lose_voices_is_refused(
    redis_server, start_server, clip, setting, bad, good
):
    server, cure = start_server(redis_url=redis_server.url), f"`{setting} {good}`"
    with redis.from_url(redis_server.url) as client:
        client.config_set(setting, bad)
    reply = server.enrol(clip)
    assert (reply.status_code, cure in reply.json()["detail"]) == (503, True)
    eventually(lambda: server.metric("store_up") == 0)
    command = [*MEANVC, "serve", "--port", "0", "--redis-url", redis_server.url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, cure in result.stderr) == (1, True)


@contextmanager
def nginx(folder, ports):
    require(shutil.which("nginx"), "nginx is not installed")
    site, port = (ROOT / "deploy/nginx.conf").read_text(), free_port()
    for usual, chosen in zip((8080, 8001, 8002), (port, *ports), strict=True):
        site = site.replace(f"127.0.0.1:{usual}", f"127.0.0.1:{chosen}")
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ {scratch} {site} }}"
    )
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "log"]) as process:
        try:
            eventually(lambda: psutil.Process(process.pid).net_connections())
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.mark.slow
def test_replicas_restart_in_turn_behind_nginx_unnoticed(
    redis_server, start_server, tmp_path, speech, clip
):
    ports, voices, restarted = (free_port(), free_port()), [], False
    settings = {"redis_url": redis_server.url, "drain_seconds": 20, "max_delay_ms": 60000}
    replicas = [start_server(port=port, **settings) for port in ports]

    def keep_enrolling(url):
        with Client(url, retries=0) as client:
            while not restarted:
                voices.append(client.enrol("Load", clip, consent=True).voice_id)
                time.sleep(0.05)

    def keep_talking(url):
        """Which blocks came back silent, of a vowel that never pauses."""
        loudest = np.abs(speech[:96000]).reshape(-1, 3200).mean(1).argmax()
        blocks = itertools.cycle(
            pieces(pcm.encode(speech[3200 * loudest :][:3200], "pcm_s16le"), 640)
        )
        with LiveStream(voices[0], url, delay_ms=1000) as stream:
            stream.wait_ready()
            heard = []
            while not restarted:
                heard.append(any(stream.process(next(blocks))))
                time.sleep(0.02)
        return [index for index, sounded in enumerate(heard) if not sounded]

    with nginx(tmp_path, ports) as url, ThreadPoolExecutor() as threads:
        try:
            enroller = threads.submit(keep_enrolling, url)
            eventually(lambda: voices)
            talkers = [threads.submit(keep_talking, url) for _ in range(4)]
            eventually(lambda: sum(each.metric("open_streams") for each in replicas) == 4)
            for index, port in enumerate(ports):
                assert replicas[index].stop() == 0
                replicas[index] = start_server(port=port, **settings)
            time.sleep(1.2)
        finally:
            restarted = True
        enroller.result()
        assert [talker.result() for talker in talkers] == [list(range(50))] * 4
        assert httpx.get(f"{url}/metrics").status_code == 404
    assert enrolled(replicas[0]) == set(voices)
