"""The two voice stores, behind one face."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import redis

from meanvc_service.voices.redis import RedisStore
from meanvc_service.voices.sqlite import SqliteStore

FORMATS = Path(__file__).with_name("formats")


class Sqlite:
    def __init__(self, folder):
        self.folder, self.settings = folder / "data", {}
        self.options = ["--data-dir", self.folder]

    def restore(self, version):
        self.folder.mkdir(exist_ok=True)
        shutil.copy(FORMATS / f"sqlite-{version}.sqlite3", self.folder / "voices.sqlite3")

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
    def __init__(self, server):
        self.url, self.folder, self._port = server.url, server.folder, server.port
        self.settings, self.options = {"redis_url": self.url}, ["--redis-url", self.url]

    def restore(self, version):
        command = ["redis-cli", "-p", str(self._port), "--pipe"]
        commands = (FORMATS / f"redis-{version}.resp").read_bytes()
        subprocess.run(command, input=commands, check=True, capture_output=True)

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
        return Redis(request.getfixturevalue("redis_server"))
    return Sqlite(tmp_path)
