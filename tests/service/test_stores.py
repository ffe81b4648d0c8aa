"""One contract for both stores, and the service on each."""

import asyncio
from contextlib import aclosing, suppress
from datetime import UTC, datetime

import pytest

from meanvc_core.audio import pcm
from meanvc_service.problems import TooManyVoicesError, UnavailableError
from meanvc_service.voices.store import Source, Voice
from tests.harness import eventually
from tests.support import saved

pytestmark = pytest.mark.anyio

OURS, THEIRS = "ours", "theirs"


@pytest.fixture
async def store(backend):
    async with aclosing(await backend.open()) as store:
        yield store


def voice(voice_id):
    return Voice(voice_id=voice_id, name="名前 \0 '\"", consent_at=datetime(2026, 5, 4, tzinfo=UTC))


async def test_what_is_added_is_there_after_reopening(backend, store):
    await store.add(OURS, voice("a"), Source(b"\0audio", b"\1"), {"model": b"\xfftensors"}, 9)
    async with aclosing(await backend.open()) as again:
        assert await again.get(OURS, "a") == voice("a")
        assert await again.source(OURS, "a") == (b"\0audio", b"\1")
        assert await again.cached(OURS, "a", "model") == b"\xfftensors"


async def test_the_cache_is_by_model(store):
    await store.add(OURS, voice("a"), Source(None, b"embedding"), {"old": b"1"}, 9)
    assert await store.cached(OURS, "a", "new") is None
    await store.cache("a", "new", b"2")
    await store.cache("a", "new", b"3")
    assert [await store.cached(OURS, "a", key) for key in ("old", "new")] == [b"1", b"3"]


async def test_a_deleted_voice_is_wholly_gone_even_if_cached_late(store):
    await store.add(OURS, voice("a"), Source(b"audio"), {"model": b"1"}, 9)
    assert [await store.delete(OURS, "a"), await store.delete(OURS, "a")] == [True, False]
    await store.cache("a", "model", b"2")
    found = (
        await store.get(OURS, "a"),
        await store.source(OURS, "a"),
        await store.cached(OURS, "a", "model"),
    )
    assert found == (None, None, None)
    assert await store.page(OURS, "", 10) == []


async def test_pages_are_in_order_of_id(store):
    await asyncio.gather(*(store.add(OURS, voice(name), Source(b"a"), {}, 9) for name in "dbeac"))
    assert await store.page(OURS, "", 2) == [voice("a"), voice("b")]
    assert await store.page(OURS, "b", 9) == [voice("c"), voice("d"), voice("e")]
    assert await store.page(OURS, "", 0) == await store.page(OURS, "e", 9) == []


async def test_another_tenants_voice_does_not_exist(store):
    await store.add(OURS, voice("a"), Source(b"audio"), {"model": b"1"}, 9)
    assert not await store.add(THEIRS, voice("a"), Source(b"other"), {}, 9)
    assert await store.get(THEIRS, "a") is await store.source(THEIRS, "a") is None
    assert await store.cached(THEIRS, "a", "model") is None
    assert (await store.page(THEIRS, "", 9), await store.delete(THEIRS, "a")) == ([], False)
    assert (await store.tenants(), await store.ended(["a"])) == ([OURS], [])
    assert await store.source(OURS, "a") == Source(b"audio")


async def test_enrolments_at_once_cannot_pass_a_tenants_limit(store):
    adding = (store.add(OURS, voice(name), Source(b"a"), {}, 2) for name in "abcde")
    results = await asyncio.gather(*adding, return_exceptions=True)
    assert sum(isinstance(result, TooManyVoicesError) for result in results) == 3
    assert len(await store.page(OURS, "", 9)) == 2
    assert await store.add(THEIRS, voice("f"), Source(b"a"), {}, 2)


async def test_a_deletion_is_announced_until_the_voice_is_restored(store):
    await store.add(OURS, voice("a"), Source(b"audio"), {}, 9)
    await store.delete(OURS, "a")
    assert await store.ended(["a", "b"]) == ["a"]
    await store.add(OURS, voice("a"), Source(b"audio"), {}, 9)
    assert await store.ended(["a"]) == []


async def test_a_deleted_voice_leaves_the_disk_too(backend, store):
    secret = b"a voice that must not outlast its deletion"

    def on_disk():
        with suppress(FileNotFoundError):
            return any(secret in path.read_bytes() for path in backend.folder.rglob("*.*"))
        return True

    await store.add(OURS, voice("a"), Source(secret), {"model": secret}, 9)
    assert on_disk()
    await store.delete(OURS, "a")
    await store.tend()
    eventually(lambda: not on_disk(), 10)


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
