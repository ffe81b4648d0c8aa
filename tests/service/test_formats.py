"""What every release has stored must open, whole, in this one. Never change a file in formats/."""

import json
import shutil
import sqlite3
import subprocess
import zipfile
from contextlib import aclosing, closing
from pathlib import Path

import numpy as np
import pytest

from meanvc_service.voices.store import FORMAT_VERSION
from meanvc_service.voices.timbres import as_reference
from tests.harness import MEANVC

ARCHIVE = Path(__file__).with_name("formats") / "archive-1.zip"
NARRATOR = "default", "Narrator 名", "Synthetic", 72000, None
WITH_EMBEDDING = "acme", "With embedding", "", 72000, list(range(256))
STORED = {1: [NARRATOR], 2: [WITH_EMBEDDING, NARRATOR]}


def voices(*arguments):
    return subprocess.run([*MEANVC, "voices", *arguments], capture_output=True, text=True)


async def contents(backend):
    found = []
    async with aclosing(await backend.open()) as store:
        for tenant in await store.tenants():
            for voice in await store.page(tenant, "", 9):
                samples, embedding = as_reference(await store.source(tenant, voice.voice_id))
                assert np.sqrt(np.mean(samples**2)) == pytest.approx(0.045, abs=0.01)
                assert (voice.consent_at.year, voice.reference.seconds) == (2027, 4.5)
                listed = None if embedding is None else embedding.tolist()
                found.append((tenant, voice.name, voice.description, len(samples), listed))
    return found


@pytest.mark.anyio
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_each_store_format_opens_and_opens_again(backend, version):
    backend.restore(version)
    assert [await contents(backend), await contents(backend)] == [STORED[version]] * 2


def test_a_voice_of_the_first_format_still_speaks(backend, start_server):
    backend.restore(1)
    server = start_server(api_keys="bare", **backend.settings).acting_as("bare")
    voice = server.http.get("/v1/voices").json()["voices"][-1]
    assert (voice["name"], server.stream(voice=voice["voice_id"]).close_code) == (NARRATOR[1], 1000)


@pytest.mark.anyio
async def test_an_archive_goes_into_any_store_once_and_comes_out_the_same(backend, tmp_path):
    reports = [voices("import", ARCHIVE, *backend.options).stdout for _ in range(2)]
    assert [report[:7] for report in reports] == ["Added 2", "Added 0"]
    assert await contents(backend) == STORED[2]
    voices("export", copy := tmp_path / "copy.zip", *backend.options)
    with zipfile.ZipFile(ARCHIVE) as first, zipfile.ZipFile(copy) as second:
        assert first.namelist() == second.namelist()
        assert all(first.read(name) == second.read(name) for name in first.namelist())
    assert copy.stat().st_mode & 0o077 == 0
    assert voices("export", copy, "--tenant", "acme", *backend.options).stdout[:7] == "Wrote 1"
    before = copy.read_bytes()
    assert voices("export", copy, "--tenant", "nobody", *backend.options).returncode == 1
    assert copy.read_bytes() == before


def test_a_damaged_archive_adds_nothing(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as whole:
        members = {name: whole.read(name) for name in whole.namelist()}
    later = json.dumps(json.loads(members["voices.json"]) | {"format_version": 2})
    last_audio = [name for name in members if name.endswith(".flac")][-1]
    for change, cause in [
        ({last_audio: b"?"}, last_audio[:-5]),
        ({"voices.json": later}, "format"),
    ]:
        with zipfile.ZipFile(path := tmp_path / "bad.zip", "w") as archive:
            for name, data in (members | change).items():
                archive.writestr(name, data)
        assert cause in voices("import", path, "--data-dir", tmp_path).stderr
    path.write_bytes(ARCHIVE.read_bytes()[:-99])
    assert "bad.zip is damaged" in voices("import", path, "--data-dir", tmp_path).stderr
    assert "no voices" in voices("export", path, "--data-dir", tmp_path).stderr


def test_exporting_changes_nothing_and_names_what_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("MEANVC_HOST", "0.0.0.0")  # as in the image. Nothing listens
    old, store = ARCHIVE.with_name("sqlite-1.sqlite3"), tmp_path / "voices.sqlite3"
    export = "export", tmp_path / "out.zip", "--data-dir", tmp_path
    assert (voices(*export).returncode, store.exists()) == (1, False)
    shutil.copy(old, store)
    assert (voices(*export).returncode, store.read_bytes()) == (0, old.read_bytes())
    shutil.copy(ARCHIVE.with_name("sqlite-2.sqlite3"), store)
    with closing(sqlite3.connect(store)) as db, db:
        ((spoilt,),) = db.execute("UPDATE audio SET flac = x'00' WHERE rowid = 1 RETURNING id")
    result = voices(*export)
    assert (result.returncode, result.stdout[:7], spoilt in result.stderr) == (1, "Wrote 1", True)
