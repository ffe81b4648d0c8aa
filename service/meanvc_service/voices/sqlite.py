"""Voices in one SQLite file."""

import asyncio
import itertools
import logging
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from meanvc_service.problems import UnavailableError
from meanvc_service.voices.store import FORMAT_VERSION, Source, Voice, check_format

log = logging.getLogger(__name__)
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
    ("ALTER TABLE voices ADD COLUMN embedding BLOB",),
)
CACHE = "INSERT OR REPLACE INTO cache SELECT id, ?, ? FROM voices WHERE id = ?"


class SqliteStore:
    """All queries run on one thread, off the event loop."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._thread = connection, ThreadPoolExecutor(1)

    @classmethod
    async def open(cls, folder: Path) -> Self:
        path = folder / "voices.sqlite3"
        try:
            return cls(await asyncio.to_thread(_connect, path))
        except (OSError, sqlite3.Error) as error:
            raise UnavailableError(f"Cannot open the voice store {path}: {error}.") from error

    async def add(self, voice: Voice, source: Source, caches: Mapping[str, bytes]) -> None:
        def insert(db: sqlite3.Connection) -> None:
            row = voice.voice_id, voice.model_dump_json(), source.embedding
            db.execute("INSERT INTO voices VALUES (?, ?, ?)", row)
            if source.flac:
                db.execute("INSERT INTO audio VALUES (?, ?)", (voice.voice_id, source.flac))
            db.executemany(CACHE, [(*cache, voice.voice_id) for cache in caches.items()])

        await self._transaction(insert)

    async def get(self, voice_id: str) -> Voice | None:
        records = await self._column("SELECT record FROM voices WHERE id = ?", voice_id)
        return Voice.model_validate_json(records[0]) if records else None

    async def page(self, after: str, limit: int) -> list[Voice]:
        query = "SELECT record FROM voices WHERE id > ? ORDER BY id LIMIT ?"
        return list(map(Voice.model_validate_json, await self._column(query, after, limit)))

    async def source(self, voice_id: str) -> Source | None:
        query = "SELECT flac, embedding FROM voices LEFT JOIN audio USING (id) WHERE id = ?"
        row = await self._transaction(lambda db: db.execute(query, [voice_id]).fetchone())
        return Source(*row) if row else None

    async def cached(self, voice_id: str, model_key: str) -> bytes | None:
        query = "SELECT tensors FROM cache WHERE id = ? AND model = ?"
        return next(iter(await self._column(query, voice_id, model_key)), None)

    async def cache(self, voice_id: str, model_key: str, tensors: bytes) -> None:
        await self._column(CACHE, model_key, tensors, voice_id)

    async def delete(self, voice_id: str) -> bool:
        query = "DELETE FROM voices WHERE id = ?"
        return await self._transaction(lambda db: db.execute(query, [voice_id]).rowcount > 0)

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
            log.error("The voice store failed: %s", error)
            raise UnavailableError(f"The voice store failed: {error}. Try again.") from error


def _connect(path: Path) -> sqlite3.Connection:
    # Voices are personal data: only their owner reads the file, and deleting overwrites them.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    connection = sqlite3.connect(path, check_same_thread=False)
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
