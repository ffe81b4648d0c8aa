"""A training corpus on disk: one long waveform, and an index of the recordings in it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, TypeAdapter

from meanvc_core.files import replacing
from meanvc_core.training.config import TrainingError
from meanvc_core.units import Samples

SAMPLES_FILE = "samples.s16le"
INDEX_FILE = "recordings.json"
FULL_SCALE = 32768


class Recording(BaseModel):
    """One speaker in one setting. Recordings lie end to end, in the order of the index."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    speaker: str
    sample_count: int
    snr_db: float


_INDEX = TypeAdapter(list[Recording])


@dataclass(frozen=True)
class Corpus:
    recordings: list[Recording]
    samples: NDArray[np.int16]


def write_corpus(folder: Path, recordings: Iterable[tuple[Recording, Samples]]) -> list[Recording]:
    """Store recordings as they arrive, so that a corpus need not fit in memory."""
    index = []
    with replacing(folder / SAMPLES_FILE) as file:
        for recording, wave in recordings:
            scaled = np.rint(wave * FULL_SCALE).clip(-FULL_SCALE, FULL_SCALE - 1)
            file.write(scaled.astype("<i2").tobytes())
            index.append(recording)
        if not index:
            raise TrainingError("There is no usable speech. Give each speaker a folder of it.")
    (folder / INDEX_FILE).write_bytes(_INDEX.dump_json(index, indent=1))
    return index


def read_corpus(folder: Path) -> Corpus:
    if not (folder / INDEX_FILE).is_file():
        raise TrainingError(f"{folder} is not a corpus: make one with `meanvc train prepare`")
    recordings = _INDEX.validate_json((folder / INDEX_FILE).read_bytes())
    samples = np.fromfile(folder / SAMPLES_FILE, "<i2")
    expected = sum(recording.sample_count for recording in recordings)
    if len(samples) != expected:
        raise TrainingError(f"{folder} should hold {expected} samples, but holds {len(samples)}")
    return Corpus(recordings, samples)
