"""Voices in one SQLite file."""

import asyncio
import itertools
import json
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Self, TypeVar

from meanvc_service.access.tenants import DEFAULT_TENANT
from meanvc_service.problems import TooManyVoicesError, UnavailableError
from meanvc_service.voices.store import ENDED_SECONDS, FORMAT_VERSION, Source, Voice, check_format

T = TypeVar("T")

# Each takes the file from one format to the next, so a new file and an old one end up alike.
MIGRATIONS = (
    (
        "CREATE TABLE voices (id TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID",
        """CREATE TABLE audio (
            id TEXT PRIMARY KEY REFERENCES voices ON DELETE CASCADE, flac BLOB NOT NULL
        )""",
        """CREATE TABLE cache (
            id TEXT REFERENCES voices ON DELETE CASCADE, model TEXT, tensors BLOB NOT NULL,
            PRIMARY KEY (id, model)
        )""",
    ),
    (
        "ALTER TABLE voices ADD COLUMN embedding BLOB",
        f"ALTER TABLE voices ADD COLUMN tenant TEXT NOT NULL DEFAULT '{DEFAULT_TENANT}'",
        "CREATE INDEX voices_by_tenant ON voices (tenant, id)",
        "CREATE TABLE ended (name TEXT PRIMARY KEY, time INTEGER NOT NULL) WITHOUT ROWID",
    ),
)
OWN = "tenant = ? AND id = ?"
CACHE = "INSERT OR REPLACE INTO cache SELECT id, ?, ? FROM voices WHERE id = ?"


class SqliteStore:
    """All queries run on one thread, off the event loop."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._thread = connection, ThreadPoolExecutor(1)

    @classmethod
    async def open(cls, folder: Path, to_read: bool = False) -> Self:
        path = folder / "voices.sqlite3"
        try:
            return cls(await asyncio.to_thread(_snapshot if to_read else _connect, path))
        except (OSError, sqlite3.Error) as error:
            raise UnavailableError(f"Cannot open the voice store {path}: {error}.") from error

    async def add(
        self, tenant: str, voice: Voice, source: Source, caches: Mapping[str, bytes], most: int
    ) -> bool:
        def insert(db: sqlite3.Connection) -> bool:
            row = voice.voice_id, voice.model_dump_json(), source.embedding, tenant
            if not db.execute("INSERT OR IGNORE INTO voices VALUES (?, ?, ?, ?)", row).rowcount:
                return False
            count = db.execute("SELECT count(*) FROM voices WHERE tenant = ?", [tenant])
            if count.fetchone()[0] > most:
                raise TooManyVoicesError(most)
            if source.flac:
                db.execute("INSERT INTO audio VALUES (?, ?)", (voice.voice_id, source.flac))
            db.executemany(CACHE, [(*cache, voice.voice_id) for cache in caches.items()])
            db.execute("DELETE FROM ended WHERE name = ?", [voice.voice_id])
            return True

        return await self._transaction(insert)

    async def get(self, tenant: str, voice_id: str) -> Voice | None:
        records = await self._column(f"SELECT record FROM voices WHERE {OWN}", tenant, voice_id)
        return Voice.model_validate_json(records[0]) if records else None

    async def page(self, tenant: str, after: str, limit: int) -> list[Voice]:
        query = "SELECT record FROM voices WHERE tenant = ? AND id > ? ORDER BY id LIMIT ?"
        return list(map(Voice.model_validate_json, await self._column(query, tenant, after, limit)))

    async def tenants(self) -> list[str]:
        return await self._column("SELECT DISTINCT tenant FROM voices ORDER BY tenant")

    async def source(self, tenant: str, voice_id: str) -> Source | None:
        query = f"SELECT flac, embedding FROM voices LEFT JOIN audio USING (id) WHERE {OWN}"
        row = await self._transaction(lambda db: db.execute(query, [tenant, voice_id]).fetchone())
        return Source(*row) if row else None

    async def cached(self, tenant: str, voice_id: str, model_key: str) -> bytes | None:
        tables = "cache JOIN voices USING (id)"
        query = f"SELECT CAST(tensors AS BLOB) FROM {tables} WHERE {OWN} AND model = ?"
        return next(iter(await self._column(query, tenant, voice_id, model_key)), None)

    async def cache(self, voice_id: str, model_key: str, tensors: bytes) -> None:
        await self._column(CACHE, model_key, tensors, voice_id)

    async def delete(self, tenant: str, voice_id: str) -> bool:
        def remove(db: sqlite3.Connection) -> bool:
            if found := db.execute(f"DELETE FROM voices WHERE {OWN}", [tenant, voice_id]).rowcount:
                _end(db, voice_id, ENDED_SECONDS)
            return bool(found)

        return await self._transaction(remove)

    async def end(self, name: str, seconds: int) -> None:
        await self._transaction(lambda db: _end(db, name, seconds))

    async def ended(self, names: Sequence[str]) -> list[str]:
        query = "SELECT name FROM ended WHERE name IN (SELECT value FROM json_each(?))"
        return await self._column(query, json.dumps(names))

    async def tend(self) -> bool:
        return False  # deleting overwrites, and each write tidies after itself

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._connection.close))
        self._thread.shutdown()

    async def _column(self, query: str, *parameters: object) -> list[Any]:
        return await self._transaction(lambda db: [row[0] for row in db.execute(query, parameters)])

    async def _transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            with self._connection:
                return work(self._connection)

        try:
            return await asyncio.wrap_future(self._thread.submit(run))
        except sqlite3.Error as error:
            message = f"The voice store failed: {error}. Try again."
            raise UnavailableError(message, type(error).__name__) from error


def _end(db: sqlite3.Connection, name: str, seconds: int) -> None:
    now = int(time.time())
    db.execute("DELETE FROM ended WHERE time < ?", [now])
    db.execute("INSERT OR REPLACE INTO ended VALUES (?, ?)", [name, now + seconds])


def _connect(path: Path) -> sqlite3.Connection:
    # Voices are personal data: only their owner reads the file, and deleting overwrites them.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    return _upgraded(sqlite3.connect(path, check_same_thread=False))


def _snapshot(path: Path) -> sqlite3.Connection:
    """A temporary copy, so that reading neither makes a store nor upgrades one."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as original:
        original.backup(copy := sqlite3.connect("", check_same_thread=False))
    return _upgraded(copy)


def _upgraded(connection: sqlite3.Connection) -> sqlite3.Connection:
    try:
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            check_format(version)
            if version < FORMAT_VERSION:
                for statement in itertools.chain(*MIGRATIONS[version:]):
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    except Exception:
        connection.close()
        raise
    return connection
