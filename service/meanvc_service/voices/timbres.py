"""Turns what a voice was enrolled from into each model's tensors."""

import asyncio
import io
import logging
from pathlib import Path

import numpy as np

from meanvc_core.audio.reading import read_audio
from meanvc_core.audio.writing import write_audio
from meanvc_core.errors import CheckpointError, UnfitVoiceError
from meanvc_core.published.embedding import embed_in_process
from meanvc_core.runtime import timbre as timbre_format
from meanvc_core.runtime.enrolment import Reference
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.timbre import Timbre
from meanvc_core.units import Samples
from meanvc_service.problems import UnavailableError
from meanvc_service.voices.store import Source
from meanvc_service.workers.pool import Pool

log = logging.getLogger(__name__)


def cache_key(model: Model) -> str:
    return f"{model.bundle.fingerprint}.{timbre_format.FORMAT_VERSION}"


class TimbreMaker:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._speaker_encoder = pool, asyncio.Lock()  # one at a time: each takes 2 GB

    async def make(self, reference: Reference, models: list[Model]) -> dict[str, Timbre]:
        """By cache key, for each of `models` that can use the reference. At least one must."""
        embeddings: dict[Path, Samples] = {}
        timbres, refusals = {}, []
        for model in models:
            whole, encoder = reference, model.bundle.speaker_encoder
            if encoder and reference.embedding is None and reference.samples is not None:
                if encoder not in embeddings:
                    embeddings[encoder] = await self._embed(encoder, reference.samples)
                whole = reference._replace(embedding=embeddings[encoder])
            try:
                whole.require_enough_for(model.manifest)
            except UnfitVoiceError as refusal:
                refusals.append(refusal)
                continue
            timbres[cache_key(model)], _ = await self._pool.enrol(model.name, whole, judge=False)
        if refusals and not timbres:
            raise refusals[0]
        return timbres

    async def _embed(self, encoder: Path, samples: Samples) -> Samples:
        try:
            async with self._speaker_encoder:
                return await embed_in_process(encoder, samples)
        except CheckpointError as error:
            log.error("%s", error)
            raise UnavailableError("The speaker encoder failed. The log has the cause.") from error


def as_source(reference: Reference) -> Source:
    samples, embedding = reference
    if samples is not None:
        write_audio(flac := io.BytesIO(), samples, "flac")
    return Source(
        None if samples is None else flac.getvalue(),
        None if embedding is None else embedding.astype("<f4").tobytes(),
    )


def as_reference(source: Source) -> Reference:
    flac, embedding = source
    return Reference(
        None if flac is None else read_audio(io.BytesIO(flac), "The stored reference"),
        None if embedding is None else np.frombuffer(embedding, "<f4"),
    )
