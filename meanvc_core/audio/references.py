"""Makes one reference, as the model expects to hear it, from a person's recordings."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np

from meanvc_core.audio.pcm import from_int16, to_int16
from meanvc_core.audio.reading import open_recording
from meanvc_core.errors import TooLargeError
from meanvc_core.runtime.reference import TOKENS_PER_SECOND, token_power, widened
from meanvc_core.units import SAMPLE_RATE, TOKEN_SAMPLES, Samples

MAX_REFERENCE_SECONDS = 120
SPEECH_RMS = 0.05  # the level at which the model was trained to hear references
SILENT_RMS = 1e-4  # -80 dBFS


def read_references(files: Iterable[tuple[BinaryIO, str]]) -> tuple[Samples, float]:
    """The reference made from named files, and the percentage of their samples that clipped."""
    recordings: list[Samples] = []
    clipped = 0
    for file, name in files:
        with open_recording(file, name, MAX_REFERENCE_SECONDS) as recording:
            recordings.append(recording.read())
        clipped += recording.clipped_samples
        if sum(map(len, recordings)) > MAX_REFERENCE_SECONDS * SAMPLE_RATE:
            raise TooLargeError(f"The files run past {MAX_REFERENCE_SECONDS} seconds. Send fewer.")
    reference = join_references(recordings)
    return reference, 100 * clipped / len(reference)


def join_references(recordings: Sequence[Samples]) -> Samples:
    """Whole tokens, all at one level, and in 16 bits so that storing them changes nothing."""
    return from_int16(to_int16(np.concatenate([_levelled(part) for part in recordings])))


def excerpt(reference: Samples, most_samples: int) -> Samples:
    """The start of a reference. One that is too long loses its long pauses first."""
    if len(reference) > most_samples:
        loud = widened(token_power(reference) > (SPEECH_RMS / 4) ** 2, TOKENS_PER_SECOND // 4)
        reference = reference[np.repeat(loud, TOKEN_SAMPLES)]
    return reference[:most_samples]


def _levelled(wave: Samples) -> Samples:
    if len(wave) < TOKEN_SAMPLES:
        return np.zeros(TOKEN_SAMPLES, np.float32)
    wave = np.pad(wave - wave.mean(), (0, -len(wave) % TOKEN_SAMPLES))
    power = token_power(wave)
    # The second measure serves where a long recording is nearly all pause.
    loud = max(np.quantile(power, 0.95), np.sort(power)[-TOKENS_PER_SECOND:][0])
    if loud < SILENT_RMS**2:
        return np.zeros_like(wave)
    return wave * float(SPEECH_RMS / np.sqrt(power[power > loud * 10**-2.5].mean()))
