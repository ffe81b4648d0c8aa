"""The mel spectrogram that mean-flow decoders make and Vocos reads, on a scale of -1 to 1."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from meanvc_core.bases import MEL_BANDS, Matrix, hann
from meanvc_core.units import HOP_SAMPLES, SAMPLE_RATE, Samples

WINDOW, FFT = 640, 1024
RANGE_DB, REFERENCE_DB = 115, 20
SILENT_MEL = -1.0


def mel_spectrogram(wave: Samples) -> Samples:
    """MeanVC 2's: [whole hops, 80], with frame n centred on sample 160 n."""
    whole = wave[: len(wave) - len(wave) % HOP_SAMPLES]
    return _mel(np.pad(whole, WINDOW // 2), least_power=0)[:-1]


def prompt_spectrogram(wave: Samples) -> Samples:
    """MeanVC's, which mirrors the ends, has one frame more, and never quite reaches silence."""
    return _mel(np.pad(wave, WINDOW // 2, "reflect"), least_power=1e-6)


def _mel(padded: Samples, least_power: float) -> Samples:
    spectrum = np.fft.rfft(sliding_window_view(padded, WINDOW)[::HOP_SAMPLES] * hann(WINDOW), FFT)
    bands = np.sqrt(spectrum.real**2 + spectrum.imag**2 + least_power) @ _slaney_bands()
    decibels = 20 * np.log10(bands.clip(min=1e-10)) - REFERENCE_DB
    mel: Samples = (2 * decibels / RANGE_DB + 1).clip(-1, 1).astype(np.float32)
    return mel


@cache
def _slaney_bands() -> Matrix:
    """Triangles of equal area, on a scale that is linear to 1 kHz and logarithmic above."""
    units = np.linspace(0, 15 + 27 * np.log(SAMPLE_RATE / 2000) / np.log(6.4), MEL_BANDS + 2)
    corners = np.where(units < 15, units * 200 / 3, 1000 * 6.4 ** ((units - 15) / 27))
    bins = np.fft.rfftfreq(FFT, 1 / SAMPLE_RATE)
    triangles = [np.interp(bins, corners, peak) for peak in np.eye(len(corners))[1:-1]]
    bands: Matrix = np.column_stack(triangles) * 2 / (corners[2:] - corners[:-2])
    return bands
