"""Turns what a voice was enrolled from into each model's tensors."""

import asyncio
import io
from pathlib import Path

import numpy as np

from meanvc_core.audio.reading import read_audio
from meanvc_core.audio.writing import write_audio
from meanvc_core.errors import CheckpointError
from meanvc_core.published.embedding import embed_in_process
from meanvc_core.runtime import timbre as timbre_format
from meanvc_core.runtime.enrolment import Reference
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.timbre import Timbre
from meanvc_core.units import Samples
from meanvc_service.problems import UnavailableError
from meanvc_service.voices.store import Source
from meanvc_service.workers.pool import Pool


def cache_key(model: Model) -> str:
    return f"{model.bundle.fingerprint}.{timbre_format.FORMAT_VERSION}"


def embedding_key(model: Model) -> str | None:
    """Models that share a speaker encoder share its slow result."""
    digest = model.manifest.speaker_encoder_sha256
    return digest and f"speaker.{digest[:16]}"


class TimbreMaker:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._speaker_encoder = pool, asyncio.Lock()  # one at a time: each takes 2 GB

    async def make(self, reference: Reference, model: Model, caches: dict[str, Timbre]) -> Timbre:
        """It takes an embedding from `caches` if it can, and adds to them whatever it makes."""
        key, encoder = embedding_key(model), model.bundle.speaker_encoder
        if key and reference.embedding is None and reference.samples is not None:
            if encoder and key not in caches:
                caches[key] = Timbre(0, {"speaker": await self._embed(encoder, reference.samples)})
            if key in caches:
                reference = reference._replace(embedding=caches[key].tensors["speaker"])
        reference.require_enough_for(model.manifest)
        timbre, _ = await self._pool.enrol(model.name, reference, judge=False)
        caches[cache_key(model)] = timbre
        return timbre

    async def _embed(self, encoder: Path, samples: Samples) -> Samples:
        try:
            async with self._speaker_encoder:
                return await embed_in_process(encoder, samples)
        except CheckpointError as error:
            raise UnavailableError("The speaker encoder failed.", str(error)) from error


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
