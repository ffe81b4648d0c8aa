"""One contract for both stores, and the service on each."""

import asyncio
import sqlite3
from contextlib import aclosing, closing
from datetime import UTC, datetime

import pytest
import redis

from meanvc_core.audio import pcm
from meanvc_service.problems import UnavailableError
from meanvc_service.voices.redis import RedisStore
from meanvc_service.voices.sqlite import SqliteStore
from meanvc_service.voices.store import Source, Voice
from tests.support import saved

pytestmark = pytest.mark.anyio


class Sqlite:
    def __init__(self, folder):
        self.folder, self.settings = folder / "data", {}

    def open(self):
        return SqliteStore.open(self.folder)

    def damage_cache(self):
        self._execute("UPDATE cache SET tensors = CAST(substr(tensors, 1, 999) AS BLOB)")

    def set_format(self, version):
        self._execute(f"PRAGMA user_version = {version}")

    def _execute(self, query):
        with closing(sqlite3.connect(self.folder / "voices.sqlite3")) as db, db:
            db.execute(query)


class Redis:
    def __init__(self, url):
        self.url, self.settings = url, {"redis_url": url}

    def open(self):
        return RedisStore.open(self.url)

    def damage_cache(self):
        with redis.from_url(self.url) as client:
            for key in client.keys("meanvc:voice:*"):
                for field, value in client.hscan_iter(key, "cache:*"):
                    client.hset(key, field, value[:-4] + b"oops")

    def set_format(self, version):
        with redis.from_url(self.url) as client:
            client.set("meanvc:format", version)


@pytest.fixture(params=["sqlite", "redis"])
def backend(request, tmp_path):
    if request.param == "redis":
        return Redis(request.getfixturevalue("redis_server").url)
    return Sqlite(tmp_path)


@pytest.fixture
async def store(backend):
    async with aclosing(await backend.open()) as store:
        yield store


def voice(voice_id):
    return Voice(voice_id=voice_id, name="名前 \0 '\"", consent_at=datetime(2026, 5, 4, tzinfo=UTC))


async def test_what_is_added_is_there_after_reopening(backend, store):
    await store.add(voice("a"), Source(b"\0audio", b"\1"), {"model": b"\xfftensors"})
    async with aclosing(await backend.open()) as again:
        assert await again.get("a") == voice("a")
        assert await again.source("a") == (b"\0audio", b"\1")
        assert await again.cached("a", "model") == b"\xfftensors"


async def test_the_cache_is_by_model(store):
    await store.add(voice("a"), Source(None, b"embedding"), {"old": b"1"})
    assert await store.cached("a", "new") is None
    await store.cache("a", "new", b"2")
    await store.cache("a", "new", b"3")
    assert [await store.cached("a", key) for key in ("old", "new")] == [b"1", b"3"]


async def test_a_deleted_voice_is_wholly_gone_even_if_cached_late(store):
    await store.add(voice("a"), Source(b"audio"), {"model": b"1"})
    assert [await store.delete("a"), await store.delete("a")] == [True, False]
    await store.cache("a", "model", b"2")
    found = await store.get("a"), await store.source("a"), await store.cached("a", "model")
    assert found == (None, None, None)
    assert await store.page("", 10) == []


async def test_pages_are_in_order_of_id(store):
    await asyncio.gather(*(store.add(voice(name), Source(b"a"), {}) for name in "dbeac"))
    assert await store.page("", 2) == [voice("a"), voice("b")]
    assert await store.page("b", 9) == [voice("c"), voice("d"), voice("e")]
    assert await store.page("", 0) == await store.page("e", 9) == []


async def test_a_later_format_is_refused(backend, store):
    backend.set_format(3)
    with pytest.raises(UnavailableError, match="format 3"):
        await backend.open()


def test_a_voice_survives_a_restart_and_a_damaged_cache(backend, start_server, speech):
    data, first = pcm.encode(speech[:16000], "pcm_s16le"), start_server(**backend.settings)
    voice_id = first.enrol(saved(speech)).json()["voice_id"]
    expected = first.stream(data, voice=voice_id).data
    assert (len(expected), first.metric("enrolment_seconds_count")) == (len(data), 1)
    assert first.stop() == 0
    backend.damage_cache()

    second = start_server(**backend.settings)
    assert [second.stream(data, voice=voice_id).data for _ in range(2)] == [expected] * 2
    assert second.metric("voice_cache_misses_total") == second.metric("voice_cache_hits_total") == 1


def test_while_redis_is_down_presets_work_and_the_rest_says_so(redis_server, start_server, speech):
    server = start_server(redis_url=redis_server.url)
    location = server.enrol(saved(speech)).headers["location"]
    redis_server.__exit__()
    reply = server.http.get(location)
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert len(server.stream(bytes(640)).data) == 640
    redis_server.__enter__()
    assert server.http.get(location).status_code == 200
