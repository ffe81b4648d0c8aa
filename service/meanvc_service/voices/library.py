"""Presets and enrolled voices as one collection, ready for the models that are served."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import BinaryIO
from weakref import WeakValueDictionary

import numpy as np

from meanvc_core.audio.references import read_references
from meanvc_core.errors import UnfitVoiceError
from meanvc_core.presets import presets
from meanvc_core.references import preset_reference
from meanvc_core.runtime.enrolment import Reference
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.reference import ReferenceReport, snr_db
from meanvc_core.runtime.timbre import Timbre
from meanvc_core.units import SAMPLE_RATE, Samples
from meanvc_service.access.tenants import Tenant
from meanvc_service.catalogue import Catalogue
from meanvc_service.metrics import Metrics
from meanvc_service.problems import ForbiddenError, UnavailableError, UnknownVoiceError
from meanvc_service.voices.store import VOICE_ID, Voice, VoiceStore
from meanvc_service.voices.timbres import (
    TimbreMaker,
    as_reference,
    as_source,
    cache_key,
    embedding_key,
)
from meanvc_service.workers.pool import Pool


class VoiceLibrary:
    def __init__(
        self, store: VoiceStore, pool: Pool, catalogue: Catalogue, metrics: Metrics
    ) -> None:
        self._store, self._pool, self._catalogue, self._metrics = store, pool, catalogue, metrics
        self._maker = TimbreMaker(pool)
        self._presets = {
            name: Voice(voice_id=name, name=name, description=preset.description, preset=True)
            for name, preset in presets().items()
        }
        self._preset_timbres: dict[tuple[str, str], Timbre] = {}
        self._rebuilding: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def load_presets(self) -> None:
        """They live in this process, so that they work while the store is down."""

        async def load(name: str, model: Model) -> None:
            reference = await asyncio.to_thread(preset_reference, name, model.bundle)
            with suppress(UnfitVoiceError):
                reference.require_enough_for(model.manifest)
                enrolment = await self._pool.enrol(model.name, reference, judge=False)
                self._preset_timbres[name, model.name] = enrolment.timbre

        models = self._catalogue.served.values()
        await asyncio.gather(*(load(name, model) for name in self._presets for model in models))
        usable = {name for name, _ in self._preset_timbres}
        self._presets = {name: voice for name, voice in self._presets.items() if name in usable}

    async def enrol(
        self,
        tenant: Tenant,
        name: str,
        description: str,
        files: Sequence[tuple[BinaryIO, str]],
        embedding: Samples | None,
    ) -> Voice:
        started, samples, report, timbres = time.monotonic(), None, None, {}
        if files:
            samples, clipped_percent = await asyncio.to_thread(read_references, files)
            report, timbre = await self._judge(samples, clipped_percent)
            if (judge := self._catalogue.judge).name in self._catalogue.served:
                timbres[cache_key(judge)] = timbre
        reference = Reference(samples, embedding)
        refusals = []
        for model in self._catalogue.served.values():
            try:
                if cache_key(model) not in timbres:
                    await self._maker.make(reference, model, timbres)
            except UnfitVoiceError as refusal:
                refusals.append(refusal)
        if len(refusals) == len(self._catalogue.served):
            raise refusals[0]
        voice = Voice(
            # Ids sort by age, which gives pages a stable order.
            voice_id=f"v{time.time_ns() // 1_000_000:012x}{secrets.token_hex(8)}",
            name=name,
            description=description,
            consent_at=datetime.now(UTC),
            reference=report,
        )
        caches = {key: timbre.to_bytes() for key, timbre in timbres.items()}
        source = await asyncio.to_thread(as_source, reference)
        await self._store.add(tenant.name, voice, source, caches, tenant.limits.max_voices)
        self._metrics.enrolment_time.observe(time.monotonic() - started)
        return voice

    async def get(self, tenant: Tenant, voice_id: str) -> Voice:
        if voice := self._presets.get(voice_id) or await self._store.get(
            tenant.name, _checked(voice_id)
        ):
            return voice
        raise UnknownVoiceError(voice_id)

    async def page(self, tenant: Tenant, after: str | None, limit: int) -> list[Voice]:
        """Presets, then enrolled voices from the oldest, starting after the voice `after`."""
        if after and after not in self._presets:
            return await self._store.page(tenant.name, after, limit)
        first = list(self._presets).index(after) + 1 if after else 0
        voices = list(self._presets.values())[first : first + limit]
        return voices + await self._store.page(tenant.name, "", limit - len(voices))

    async def delete(self, tenant: Tenant, voice_id: str) -> None:
        if voice_id in self._presets:
            raise ForbiddenError(f"{voice_id!r} is a preset, and cannot be deleted.")
        if not await self._store.delete(tenant.name, _checked(voice_id)):
            raise UnknownVoiceError(voice_id)

    async def timbre(self, tenant: Tenant, voice_id: str, model: Model) -> Timbre:
        """From the cache, or else from the source: after a change of model, or damage."""
        if voice_id in presets():
            if (voice_id, model.name) not in self._preset_timbres:
                raise UnfitVoiceError(
                    f"The model {model.name!r} has no presets, as it was imported with no speaker "
                    "encoder. Use a voice that was enrolled with an embedding."
                )
            return self._preset_timbres[voice_id, model.name]
        if timbre := await self._cached(tenant, _checked(voice_id), model):
            return timbre
        # Of the callers that ask at once, only the first does the work.
        async with self._rebuilding.setdefault(f"{tenant.name}/{voice_id}", asyncio.Lock()):
            return await self._cached(tenant, voice_id, model) or await self._rebuild(
                tenant, voice_id, model
            )

    async def _judge(
        self, samples: Samples, clipped_percent: float
    ) -> tuple[ReferenceReport, Timbre]:
        judge = self._catalogue.judge.name
        timbre, speech_seconds = await self._pool.enrol(judge, Reference(samples), judge=True)
        report = ReferenceReport(
            seconds=round(len(samples) / SAMPLE_RATE, 1),
            speech_seconds=round(speech_seconds, 1),
            snr_db=round(snr_db(samples), 1),
            clipped_percent=round(clipped_percent, 2),
            pitch_hz=round(np.exp(timbre.log_pitch), 1),
        )
        return report, timbre

    async def _stored(self, tenant: Tenant, voice_id: str, key: str) -> Timbre | None:
        return Timbre.from_bytes(await self._store.cached(tenant.name, voice_id, key) or b"")

    async def _cached(self, tenant: Tenant, voice_id: str, model: Model) -> Timbre | None:
        timbre = await self._stored(tenant, voice_id, cache_key(model))
        if timbre:
            self._metrics.cache_hits.inc()
        return timbre

    async def _rebuild(self, tenant: Tenant, voice_id: str, model: Model) -> Timbre:
        if (source := await self._store.source(tenant.name, voice_id)) is None:
            raise UnknownVoiceError(voice_id)
        self._metrics.cache_misses.inc()
        reference = await asyncio.to_thread(as_reference, source)
        caches, key = {}, embedding_key(model)
        if key and (embedding := await self._stored(tenant, voice_id, key)):
            caches[key] = embedding
        timbre = await self._maker.make(reference, model, caches)
        with suppress(UnavailableError):  # a full store can still serve its voices
            for name, made in caches.items():
                await self._store.cache(voice_id, name, made.to_bytes())
        return timbre


def _checked(voice_id: str) -> str:
    """What cannot be an id never reaches the store."""
    if not VOICE_ID.fullmatch(voice_id):
        raise UnknownVoiceError(voice_id)
    return voice_id
