"""Voices in Redis, where replicas share them. A voice is one hash, so it goes all at once."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as LostConnection
from redis.exceptions import RedisError

from meanvc_service.problems import UnavailableError
from meanvc_service.voices.store import FORMAT_VERSION, Source, Voice, check_format

log = logging.getLogger(__name__)

FORMAT_KEY, INDEX_KEY, VOICE_KEY = "meanvc:format", "meanvc:voices", "meanvc:voice:"
TIMEOUT_SECONDS = 1
SET_IF_PRESENT = """
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
"""


class RedisStore:
    def __init__(self, url: str) -> None:
        connections = BlockingConnectionPool.from_url(
            url,
            timeout=TIMEOUT_SECONDS,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            # Once, for connections that a restart of Redis left dead. Timeouts fail at once.
            retry=Retry(NoBackoff(), 1, (LostConnection,)),
        )
        self._redis: Any = Redis.from_pool(connections)  # its annotations mix sync and async

    @classmethod
    async def open(cls, url: str) -> Self:
        store = cls(url)
        try:
            with _reaching_redis():
                await store._redis.set(FORMAT_KEY, FORMAT_VERSION, nx=True)
                check_format(int(await store._redis.get(FORMAT_KEY)))
        except UnavailableError:
            await store.aclose()
            raise
        return store

    async def add(self, voice: Voice, source: Source, caches: Mapping[str, bytes]) -> None:
        fields = {name: part for name, part in source._asdict().items() if part}
        fields |= {f"cache:{model_key}": tensors for model_key, tensors in caches.items()}
        fields["record"] = voice.model_dump_json()
        transaction = self._redis.pipeline().hset(VOICE_KEY + voice.voice_id, mapping=fields)
        with _reaching_redis():
            await transaction.zadd(INDEX_KEY, {voice.voice_id: 0}).execute()

    async def get(self, voice_id: str) -> Voice | None:
        record = await self._field(voice_id, "record")
        return Voice.model_validate_json(record) if record else None

    async def page(self, after: str, limit: int) -> list[Voice]:
        voices: list[Voice] = []
        with _reaching_redis():
            # More than one round only if voices are deleted between the two reads.
            while (wanted := limit - len(voices)) and (
                ids := await self._redis.zrangebylex(INDEX_KEY, f"({after}", "+", 0, wanted)
            ):
                reads = self._redis.pipeline(transaction=False)
                for voice_id in ids:
                    reads.hget(VOICE_KEY.encode() + voice_id, "record")
                voices += map(Voice.model_validate_json, filter(None, await reads.execute()))
                after = ids[-1].decode()
        return voices

    async def source(self, voice_id: str) -> Source | None:
        with _reaching_redis():
            parts = await self._redis.hmget(VOICE_KEY + voice_id, Source._fields)
        return Source(*parts) if any(parts) else None

    async def cached(self, voice_id: str, model_key: str) -> bytes | None:
        return await self._field(voice_id, f"cache:{model_key}")

    async def cache(self, voice_id: str, model_key: str, tensors: bytes) -> None:
        with _reaching_redis():
            key = VOICE_KEY + voice_id
            await self._redis.eval(SET_IF_PRESENT, 1, key, f"cache:{model_key}", tensors)

    async def delete(self, voice_id: str) -> bool:
        transaction = self._redis.pipeline().delete(VOICE_KEY + voice_id).zrem(INDEX_KEY, voice_id)
        with _reaching_redis():
            return any(await transaction.execute())

    async def aclose(self) -> None:
        await self._redis.aclose()

    async def _field(self, voice_id: str, field: str) -> bytes | None:
        with _reaching_redis():
            value: bytes | None = await self._redis.hget(VOICE_KEY + voice_id, field)
            return value


@contextmanager
def _reaching_redis() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        log.error("Redis failed: %.200s", error)
        raise UnavailableError("The voice store is not answering. Try again shortly.") from error
