"""The mel spectrogram that mean-flow decoders make and Vocos reads, on a scale of -1 to 1."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from meanvc_core.bases import hann, slaney_bands
from meanvc_core.units import HOP_SAMPLES, Samples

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
    bands = np.sqrt(spectrum.real**2 + spectrum.imag**2 + least_power) @ slaney_bands(FFT)
    decibels = 20 * np.log10(bands.clip(min=1e-10)) - REFERENCE_DB
    mel: Samples = (2 * decibels / RANGE_DB + 1).clip(-1, 1).astype(np.float32)
    return mel
