"""Fixed linear transforms, as matrices that multiply from the right.

At these sizes a matrix product beats ONNX Runtime's DFT operator many times over, and it takes
in windows and pre-emphasis for nothing. A spectrum is its real parts, then its imaginary parts.
Graphs refer to these functions by name, so bundles need not store the matrices.
"""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from meanvc_core.units import HOP_SAMPLES, SAMPLE_RATE

Matrix: TypeAlias = NDArray[np.floating[Any]]

MEL_BANDS = 80
KALDI_WINDOW, KALDI_FFT, PRE_EMPHASIS = 400, 512, 0.97
LOW_BAND_WINDOW, LOW_BAND_FFT, LOW_BAND_BINS = 640, 1024, 160
TARGET_WINDOW, TARGET_FFT = 512, 1024
FILTER_FFT = 4 * HOP_SAMPLES
FILTER_BINS = FILTER_FFT // 2 + 1


def kaldi_spectrum() -> Matrix:
    """400 samples to 257 bins as Kaldi does it: no mean, pre-emphasis, Povey's window."""
    frames = (np.eye(KALDI_WINDOW) - 1 / KALDI_WINDOW) * 32768
    frames -= PRE_EMPHASIS * np.column_stack([frames[:, 0], frames[:, :-1]])
    return _parts(np.fft.rfft(frames * np.hanning(KALDI_WINDOW) ** 0.85, KALDI_FFT))


def kaldi_bands() -> Matrix:
    """257 bins of power to 80 mel bands."""
    return mel_bands(KALDI_FFT, lowest_hz=20)


def de_emphasised_sum() -> Matrix:
    """257 bins of Kaldi's power to their total as it was before pre-emphasis."""
    response = np.abs(np.fft.rfft([1, -PRE_EMPHASIS], KALDI_FFT))
    return (response**-2)[:, None]


def low_band_spectrum() -> Matrix:
    """640 samples to the 160 finely spaced bins below 2.5 kHz, which resolve harmonics."""
    spectrum = np.fft.rfft(np.diag(hann(LOW_BAND_WINDOW)), LOW_BAND_FFT)
    return _parts(spectrum[:, :LOW_BAND_BINS])


def target_spectrum() -> Matrix:
    """512 samples to 513 bins."""
    return _parts(np.fft.rfft(np.diag(hann(TARGET_WINDOW)), TARGET_FFT))


def target_bands() -> Matrix:
    """513 bins to their mean in each of 80 mel bands."""
    return mel_means(TARGET_FFT)


def excitation_spectrum() -> Matrix:
    """Two hops of excitation to 321 bins, leaving room for a filter's tail."""
    return _parts(np.fft.rfft(np.diag(hann(2 * HOP_SAMPLES)), FILTER_FFT))


def minimum_phase() -> Matrix:
    """Log magnitudes to the phases of the quickest causal filter that has them."""
    causal = np.concatenate([[1], np.full(FILTER_BINS - 2, 2), [1], np.zeros(FILTER_BINS - 2)])
    return np.fft.rfft(np.fft.irfft(np.eye(FILTER_BINS)) * causal).imag


def filtered_wave() -> Matrix:
    """321 bins back to four hops of samples, of which the last fades out."""
    fade = np.concatenate([np.ones(3 * HOP_SAMPLES), hann(2 * HOP_SAMPLES)[HOP_SAMPLES:]])
    return _inverse_spectrum() * fade


def windowed_wave() -> Matrix:
    """321 bins back to four hops of samples, under the window of an inverse STFT."""
    return _inverse_spectrum() * hann(FILTER_FFT)


def mel_corners_hz(lowest_hz: float) -> Matrix:
    """The 82 corners of 80 triangles, evenly spaced on the HTK mel scale up to 8 kHz."""
    corners = np.linspace(_mel(lowest_hz), _mel(SAMPLE_RATE / 2), MEL_BANDS + 2)
    hertz: Matrix = 700 * np.expm1(corners)
    return hertz


def mel_bands(fft_size: int, lowest_hz: float) -> Matrix:
    """[bins, 80] triangles whose sides are straight on the mel scale."""
    corners = _mel(mel_corners_hz(lowest_hz))
    bins = _mel(np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE))
    return np.column_stack([np.interp(bins, corners, peak) for peak in np.eye(len(corners))[1:-1]])


def mel_means(fft_size: int) -> Matrix:
    """[bins, 80] triangles from 0 Hz that each add up to 1."""
    bands = mel_bands(fft_size, lowest_hz=0)
    means: Matrix = bands / bands.sum(0)
    return means


@cache
def slaney_bands(fft_size: int) -> Matrix:
    """[bins, 80] triangles of equal area, on a scale that is linear below 1 kHz."""
    units = np.linspace(0, 15 + 27 * np.log(SAMPLE_RATE / 2000) / np.log(6.4), MEL_BANDS + 2)
    corners = np.where(units < 15, units * 200 / 3, 1000 * 6.4 ** ((units - 15) / 27))
    bins = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)
    triangles = [np.interp(bins, corners, peak) for peak in np.eye(len(corners))[1:-1]]
    bands: Matrix = np.column_stack(triangles) * 2 / (corners[2:] - corners[:-2])
    return bands


def _mel(hertz: Matrix | float) -> Matrix:
    mel: Matrix = np.log1p(np.asarray(hertz) / 700)
    return mel


def hann(size: int) -> Matrix:
    return np.hanning(size + 1)[:-1]


def _inverse_spectrum() -> Matrix:
    bins = np.eye(FILTER_BINS)
    return np.fft.irfft(np.concatenate([bins, 1j * bins]))


def _parts(spectrum: NDArray[np.complex128]) -> Matrix:
    return np.concatenate([spectrum.real, spectrum.imag], axis=1)
