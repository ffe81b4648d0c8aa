"""Voices in Redis, where replicas share them. A voice is one hash, so it goes all at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as LostConnection
from redis.exceptions import RedisError, ResponseError

from meanvc_service.access.tenants import DEFAULT_TENANT
from meanvc_service.problems import TooManyVoicesError, UnavailableError, UnconfirmedError
from meanvc_service.voices.store import ENDED_SECONDS, FORMAT_VERSION, Source, Voice, check_format

FORMAT_KEY, INDEX_KEY, VOICE_KEY = "meanvc:format", "meanvc:voices:", "meanvc:voice:"
ENDED_KEY, UNSWEPT_KEY, SWEPT_KEY = "meanvc:ended:", "meanvc:unswept", "meanvc:swept"
TIMEOUT_SECONDS, SWEEP_SECONDS = 1, 600

# Gives the format that was found. Format 1 had one index, and no tenants.
UPGRADE = f"""
local found = tonumber(redis.call('GET', KEYS[1]) or 0)
if found == 1 and redis.call('EXISTS', 'meanvc:voices') == 1 then
  for _, id in ipairs(redis.call('ZRANGE', 'meanvc:voices', 0, -1)) do
    redis.call('HSET', '{VOICE_KEY}' .. id, 'tenant', '{DEFAULT_TENANT}')
  end
  redis.call('RENAME', 'meanvc:voices', '{INDEX_KEY}{DEFAULT_TENANT}')
end
if found < {FORMAT_VERSION} then redis.call('SET', KEYS[1], {FORMAT_VERSION}) end
return found
"""
ADD = """
local voice, index, id, most = KEYS[1], KEYS[2], ARGV[1], tonumber(ARGV[2])
if redis.call('EXISTS', voice) == 1 then return 'present' end
if redis.call('ZCARD', index) >= most then return 'full' end
redis.call('HSET', voice, unpack(ARGV, 3))
redis.call('ZADD', index, 0, id)
redis.call('DEL', KEYS[3])
return 'added'
"""
# The first write is a deletion, so that Redis allows it all even when its memory is full.
DELETE = f"""
if redis.call('HGET', KEYS[1], 'tenant') ~= ARGV[2] then return 0 end
redis.call('DEL', KEYS[1])
redis.call('ZREM', KEYS[2], ARGV[1])
redis.call('SET', KEYS[3], 1, 'EX', {ENDED_SECONDS})
redis.call('SET', KEYS[4], 1)
return 1
"""
SET_IF_PRESENT = """
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
"""


class RedisStore:
    def __init__(self, url: str, durable: bool) -> None:
        connections = BlockingConnectionPool.from_url(
            url,
            timeout=TIMEOUT_SECONDS,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            # Once, for connections that a restart of Redis left dead. Timeouts fail at once.
            retry=Retry(NoBackoff(), 1, (LostConnection,)),
        )
        self._redis: Any = Redis.from_pool(connections)  # its annotations mix sync and async
        self._durable = durable

    @classmethod
    async def open(cls, url: str, durable: bool = False, to_read: bool = False) -> Self:
        """`durable` vouches for a Redis that keeps its data by other means than an append log."""
        store = cls(url, durable)
        try:
            if to_read:
                await store._require_current_format()
            else:
                await store._require_retention()
                await store._upgrade()
        except UnavailableError:
            await store.aclose()
            raise
        return store

    async def add(
        self, tenant: str, voice: Voice, source: Source, caches: Mapping[str, bytes], most: int
    ) -> bool:
        await self._require_retention(and_room=True)
        fields = {"tenant": tenant, "record": voice.model_dump_json()} | source._asdict()
        fields |= {f"cache:{model_key}": tensors for model_key, tensors in caches.items()}
        pairs = [item for pair in fields.items() if pair[1] for item in pair]
        keys = _keys(tenant, voice.voice_id)
        try:
            with _reaching_redis():
                result = await self._redis.eval(ADD, len(keys), *keys, voice.voice_id, most, *pairs)
        except UnavailableError as error:
            raise UnconfirmedError(
                "The store did not confirm the voice. List the voices before enrolling again.",
                error.cause,
            ) from None
        if result == b"full":
            raise TooManyVoicesError(most)
        return bool(result == b"added")

    async def get(self, tenant: str, voice_id: str) -> Voice | None:
        (record,) = await self._fields(tenant, voice_id, "record")
        return Voice.model_validate_json(record) if record else None

    async def page(self, tenant: str, after: str, limit: int) -> list[Voice]:
        voices: list[Voice] = []
        with _reaching_redis():
            # More than one round only if voices are deleted between the two reads.
            while (wanted := limit - len(voices)) and (
                ids := await self._redis.zrangebylex(
                    INDEX_KEY + tenant, f"({after}", "+", 0, wanted
                )
            ):
                reads = self._redis.pipeline(transaction=False)
                for voice_id in ids:
                    reads.hget(VOICE_KEY.encode() + voice_id, "record")
                voices += map(Voice.model_validate_json, filter(None, await reads.execute()))
                after = ids[-1].decode()
        return voices

    async def tenants(self) -> list[str]:
        with _reaching_redis():
            keys = {key async for key in self._redis.scan_iter(f"{INDEX_KEY}*", 1000)}
        return sorted(key.decode().removeprefix(INDEX_KEY) for key in keys)

    async def source(self, tenant: str, voice_id: str) -> Source | None:
        flac, embedding = await self._fields(tenant, voice_id, *Source._fields)
        return Source(flac, embedding) if flac or embedding else None

    async def cached(self, tenant: str, voice_id: str, model_key: str) -> bytes | None:
        return (await self._fields(tenant, voice_id, f"cache:{model_key}"))[0]

    async def cache(self, voice_id: str, model_key: str, tensors: bytes) -> None:
        with _reaching_redis():
            key = VOICE_KEY + voice_id
            await self._redis.eval(SET_IF_PRESENT, 1, key, f"cache:{model_key}", tensors)

    async def delete(self, tenant: str, voice_id: str) -> bool:
        keys = *_keys(tenant, voice_id), UNSWEPT_KEY
        with _reaching_redis():
            return bool(await self._redis.eval(DELETE, len(keys), *keys, voice_id, tenant))

    async def end(self, name: str, seconds: int) -> None:
        with _reaching_redis():
            await self._redis.set(ENDED_KEY + name, 1, ex=seconds)

    async def ended(self, names: Sequence[str]) -> list[str]:
        with _reaching_redis():
            marks = await self._redis.mget([ENDED_KEY + name for name in names]) if names else []
        return [name for name, mark in zip(names, marks, strict=True) if mark]

    async def tend(self) -> bool:
        if not await self._upgrade():
            return True
        with _reaching_redis(), suppress(ResponseError):  # refused when Redis is full
            await self._sweep()
        await self._require_retention(and_room=True)
        return False

    async def _sweep(self) -> None:
        """The append log holds a deleted voice until it is rewritten."""
        if await self._redis.exists(UNSWEPT_KEY) and (
            await self._redis.set(SWEPT_KEY, 1, nx=True, ex=SWEEP_SECONDS)
        ):
            await self._redis.delete(UNSWEPT_KEY)
            try:
                await self._redis.bgrewriteaof()
            except ResponseError:  # an earlier rewrite is under way, or the host forbids it
                await self._redis.set(UNSWEPT_KEY, 1)

    async def _require_current_format(self) -> None:
        with _reaching_redis():
            found = int(await self._redis.get(FORMAT_KEY) or FORMAT_VERSION)
        check_format(found)
        if found < FORMAT_VERSION:
            raise UnavailableError(f"Redis has format {found}. Start the service to upgrade it.")

    async def aclose(self) -> None:
        await self._redis.aclose()

    async def _upgrade(self) -> int:
        with _reaching_redis():
            found: int = await self._redis.eval(UPGRADE, 1, FORMAT_KEY)
        check_format(found)
        return found

    async def _require_retention(self, and_room: bool = False) -> None:
        """By INFO, since hosted Redis often hides CONFIG."""
        with _reaching_redis():
            reads = self._redis.pipeline(transaction=False).info("memory").info("persistence")
            memory, persistence = await reads.execute()
        if memory.get("maxmemory_policy", "").startswith("allkeys"):
            raise UnavailableError(
                "Redis is set up to evict voices. Give it `maxmemory-policy noeviction`."
            )
        if and_room and 0 < memory.get("maxmemory", 0) <= memory["used_memory"]:
            raise UnavailableError(
                "The voice store is full. Delete voices, or give Redis more room."
            )
        if not (persistence.get("aof_enabled") or self._durable):
            raise UnavailableError(
                "Redis would forget voices in a crash. Give it `appendonly yes`, or set "
                "MEANVC_REDIS_DURABLE=true if it keeps every write by other means."
            )

    async def _fields(self, tenant: str, voice_id: str, *fields: str) -> list[bytes | None]:
        with _reaching_redis():
            owner, *values = await self._redis.hmget(VOICE_KEY + voice_id, "tenant", *fields)
        return values if owner == tenant.encode() else [None] * len(fields)


def _keys(tenant: str, voice_id: str) -> tuple[str, str, str]:
    return VOICE_KEY + voice_id, INDEX_KEY + tenant, ENDED_KEY + voice_id


@contextmanager
def _reaching_redis() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        # A pipeline's error quotes its command first, and that may hold what a user sent.
        cause = str(error).rpartition("caused error: ")[2][:200]
        raise UnavailableError(
            "The voice store is not answering. Try again shortly.", cause
        ) from None
