"""Folders of ordinary audio, one a speaker, to a corpus."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from meanvc_core.audio.reading import find_audio, read_path
from meanvc_core.audio.references import SPEECH_RMS, join_references
from meanvc_core.errors import BadAudioError
from meanvc_core.runtime.reference import MIN_SPEECH_SECONDS, snr_db
from meanvc_core.training.config import TrainingError
from meanvc_core.training.corpus import Recording, write_corpus
from meanvc_core.units import SAMPLE_RATE, TOKEN_SAMPLES, Samples

AUDIBLE = SPEECH_RMS / 4  # a peak
MARGIN_TOKENS = 7
LEAST_TUNING_SECONDS = 30

Skip = Callable[[str], None]


def prepare(speakers: Path, output: Path, skip: Skip) -> list[Recording]:
    """Writes the corpus and returns its index. `skip` is told of all that is left out, and why."""
    return write_corpus(output, _recordings(speakers, _settings(speakers, skip), skip))


def prepare_one(speech: Path, output: Path, skip: Skip) -> None:
    """A corpus of one person, from a recording or a folder of them."""
    paths = find_audio(speech) if speech.is_dir() else [speech]
    wave = np.concatenate([np.zeros(0, np.float32), *_speech(paths, skip)])
    if (seconds := len(wave) // SAMPLE_RATE) < LEAST_TUNING_SECONDS:
        raise TrainingError(
            f"{speech} has {seconds} s of sound. Tuning needs {LEAST_TUNING_SECONDS}, and a few "
            "minutes is better."
        )
    write_corpus(
        output, [(Recording(speaker="", sample_count=len(wave), snr_db=snr_db(wave)), wave)]
    )


def _settings(speakers: Path, skip: Skip) -> Iterable[list[Path]]:
    """Files by folder. A speaker's subfolders stay apart, as microphones and rooms may differ."""
    folders: dict[Path, list[Path]] = {}
    for path in find_audio(speakers):
        if path.parent == speakers:
            skip(f"{path} is not in a speaker's folder.")
        else:
            folders.setdefault(path.parent, []).append(path)
    return folders.values()


def _recordings(
    speakers: Path, settings: Iterable[list[Path]], skip: Skip
) -> Iterator[tuple[Recording, Samples]]:
    for paths in settings:
        folder = paths[0].parent
        wave = np.concatenate([np.zeros(0, np.float32), *_speech(paths, skip)])
        if len(wave) < MIN_SPEECH_SECONDS * SAMPLE_RATE:
            skip(f"{folder} has under {MIN_SPEECH_SECONDS} seconds of sound.")
            continue
        speaker = os.fsencode(folder.relative_to(speakers).parts[0]).decode(errors="replace")
        yield Recording(speaker=speaker, sample_count=len(wave), snr_db=snr_db(wave)), wave


def _speech(paths: Iterable[Path], skip: Skip) -> Iterator[Samples]:
    """Each file at the level of a reference, without the silence at its ends."""
    for path in paths:
        try:
            wave = join_references([read_path(path)])
        except (BadAudioError, OSError) as error:
            skip(str(error))
            continue
        tokens = wave.reshape(-1, TOKEN_SAMPLES)
        audible = np.flatnonzero(np.abs(tokens).max(1) > AUDIBLE)
        if len(audible):
            yield tokens[max(audible[0] - MARGIN_TOKENS, 0) : audible[-1] + MARGIN_TOKENS].ravel()
        else:
            skip(f"{path} is silent.")
