"""Backs voices up as a ZIP file, and restores them into any store."""

import json
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import BinaryIO, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from meanvc_core.errors import BadRequestError, MeanVCError
from meanvc_core.units import EMBEDDING_WIDTH
from meanvc_service.access.tenants import TenantName
from meanvc_service.voices.store import VOICE_ID, Source, Voice, VoiceStore
from meanvc_service.voices.timbres import as_reference

INDEX, PAGE, MAX_PART_BYTES = "voices.json", 500, 16 << 20


class Entry(BaseModel):
    """Each of `parts` is a member named ID.PART."""

    model_config = ConfigDict(extra="forbid")

    tenant: TenantName
    voice: Voice
    parts: list[Literal["flac", "embedding"]]

    @field_validator("voice")
    @classmethod
    def _was_enrolled(cls, voice: Voice) -> Voice:
        if voice.preset or not VOICE_ID.fullmatch(voice.voice_id):
            raise ValueError("it is not an enrolled voice")
        return voice


class Index(BaseModel):
    format_version: Literal[1] = 1
    voices: list[Entry]


async def export_voices(
    store: VoiceStore, file: BinaryIO, only_tenant: str | None, left_out: Callable[[str], None]
) -> int:
    """Caches are not kept, as any service makes them again. Nor is what could not be imported."""
    entries = []
    with zipfile.ZipFile(file, "w") as archive:
        for tenant in [only_tenant] if only_tenant else await store.tenants():
            async for voice in _all_voices(store, tenant):
                if not (source := await store.source(tenant, voice.voice_id)):
                    continue  # deleted meanwhile
                try:
                    _check(source, voice.voice_id)
                except ValueError as error:
                    left_out(str(error))
                    continue
                parts = {name: part for name, part in source._asdict().items() if part}
                for name, part in parts.items():
                    archive.writestr(f"{voice.voice_id}.{name}", part)
                entries.append({"tenant": tenant, "voice": voice, "parts": list(parts)})
        index = Index.model_validate({"voices": entries})
        archive.writestr(INDEX, index.model_dump_json(indent=1))
    return len(entries)


async def import_voices(store: VoiceStore, file: BinaryIO, name: str) -> Counter[bool]:
    """How many were added, and how many were there already. A bad archive adds nothing."""
    added: Counter[bool] = Counter()
    try:
        with zipfile.ZipFile(file) as archive:
            entries = Index.model_validate(json.loads(archive.read(INDEX))).voices
            for entry in entries:
                _check(_source(archive, entry), entry.voice.voice_id)
            for entry in entries:
                source = _source(archive, entry)
                added[await store.add(entry.tenant, entry.voice, source, {}, sys.maxsize)] += 1
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
        fault = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" if fault else error
        raise BadRequestError(
            f"{name} is damaged, or is not a voice archive of this release ({cause})."
        ) from error
    return added


async def _all_voices(store: VoiceStore, tenant: str) -> AsyncIterator[Voice]:
    after = ""
    while voices := await store.page(tenant, after, PAGE):
        for voice in voices:
            yield voice
        after = voices[-1].voice_id


def _source(archive: zipfile.ZipFile, entry: Entry) -> Source:
    members = {part: archive.getinfo(f"{entry.voice.voice_id}.{part}") for part in entry.parts}
    if not members or any(member.file_size > MAX_PART_BYTES for member in members.values()):
        raise ValueError(f"{entry.voice.voice_id} is empty or too large")
    parts = {str(part): archive.read(member) for part, member in members.items()}
    return Source(parts.get("flac"), parts.get("embedding"))


def _check(source: Source, voice_id: str) -> None:
    try:
        _, embedding = as_reference(source)
    except MeanVCError as error:
        raise ValueError(f"{voice_id}: {error}") from error
    if embedding is not None and len(embedding) != EMBEDDING_WIDTH:
        raise ValueError(f"the embedding of {voice_id} has {len(embedding)} values")
