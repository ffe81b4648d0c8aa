"""Keeps hum, tones and DC, which the model would take for a voice, out of the output."""

import numpy as np

from meanvc_core.units import TOKEN_SAMPLES, Samples

STEADY_BELOW = 0.15  # unsteadiness: see `meanvc_core.nn.frontend.Unsteadiness`
STEADY_TOKENS = 12  # longer than any voice stays in phase
# In filter bank units, of which one is 17.4 dB.
MARGIN, AUDIBLE_EXCESS, GONE = 0.15, 0.02, 0.8
SILENT_LEVEL = -2.9  # what the prosody encoder reports for digital silence

DC_MEMORY_TOKENS = 25
_TAPER = np.hanning(TOKEN_SAMPLES).astype(np.float32)
_TAPER /= _TAPER.sum()


class HumGate:
    """Learns the spectrum of a steady sound, and then knows it at once in every pause."""

    def __init__(self) -> None:
        self._steady: list[Samples] = []
        self._hum: Samples | None = None

    def is_only_hum(self, fbank: Samples, unsteadiness: float) -> bool:
        """Judge the next token by its filter banks, [2, 80]."""
        if unsteadiness >= STEADY_BELOW:
            self._steady.clear()
        else:
            self._steady.append(fbank.max(0))
            if len(self._steady) == STEADY_TOKENS:
                self._hum = np.max(self._steady, 0)
                self._steady.clear()
        if self._hum is None:
            return False
        if fbank.max() < self._hum.max() - GONE:
            self._hum = None
            return False
        return bool(np.maximum(fbank - self._hum - MARGIN, 0).mean() < AUDIBLE_EXCESS)


class OffsetTracker:
    """Follows a DC offset, from the first token on."""

    def __init__(self) -> None:
        self._offset = 0.0
        self._heard = 0

    def __call__(self, token_mean: float) -> float:
        self._heard = min(self._heard + 1, DC_MEMORY_TOKENS)
        self._offset += (token_mean - self._offset) / self._heard
        return self._offset


def without_offsets(audio: Samples, trackers: list[OffsetTracker]) -> Samples:
    """Take each stream's DC offset out of [streams, whole tokens] of samples."""
    tokens = audio.reshape(len(audio), -1, TOKEN_SAMPLES)
    means = np.vecdot(tokens, _TAPER).tolist()  # tapered, so that low pitches do not leak in
    offsets = [list(map(track, row)) for track, row in zip(trackers, means, strict=True)]
    return (tokens - np.array(offsets, np.float32)[..., None]).reshape(audio.shape)
