"""Samples to the spectra that the encoders read."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from meanvc_core import bases
from meanvc_core.nn.basis import Basis
from meanvc_core.nn.sequence import Past, windows
from meanvc_core.units import FRAMES_PER_TOKEN, HOP_SAMPLES


class Spectra(NamedTuple):
    """One row a frame. Each frame ends where its hop ends, so none looks ahead."""

    kaldi: Tensor  # [B, F, 514], complex in two halves
    fbank: Tensor  # [B, F, 80], scaled log power
    low_band: Tensor  # [B, F, 160], scaled log magnitude


def power(spectrum: Tensor) -> Tensor:
    real, imaginary = (spectrum * spectrum).chunk(2, -1)
    return real + imaginary


class FrontEnd(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.kaldi = Basis(bases.kaldi_spectrum)
        self.bands = Basis(bases.kaldi_bands)
        self.low_band = Basis(bases.low_band_spectrum)

    def forward(self, wave: Tensor, past: Past = None) -> tuple[Spectra, Past]:
        """`wave` is [B, whole hops] of samples."""
        hops = wave.reshape(wave.shape[0], -1, HOP_SAMPLES)
        recent, past = windows(hops, past, bases.LOW_BAND_WINDOW // HOP_SAMPLES)
        frames = recent.flatten(2)
        kaldi = self.kaldi(frames[..., -bases.KALDI_WINDOW :])
        low_band = ((power(self.low_band(frames)).sqrt() + 1e-3).log() + 2.5) / 2
        return Spectra(kaldi, self.fbank(power(kaldi)), low_band), past

    def fbank(self, kaldi_power: Tensor) -> Tensor:
        bands: Tensor = self.bands(kaldi_power)
        return (bands.clamp(min=1).log() - 14) / 4


class TargetMel(nn.Module):
    """The mel frames [B, F, 80] that the decoder should make on hearing a wave.

    Each is centred two hops before the end of its hop, as the model speaks that late.
    """

    def __init__(self) -> None:
        super().__init__()
        self.spectrum = Basis(bases.target_spectrum)
        self.bands = Basis(bases.target_bands)

    def forward(self, wave: Tensor, past: Past = None) -> tuple[Tensor, Past]:
        recent, past = windows(wave.reshape(wave.shape[0], -1, HOP_SAMPLES), past, 4)
        margin = 2 * HOP_SAMPLES - bases.TARGET_WINDOW // 2
        magnitude = power(self.spectrum(recent.flatten(2)[..., margin:-margin])).sqrt()
        return ((self.bands(magnitude) + 2e-4).log() + 2.5) / 2, past


class Unsteadiness(nn.Module):
    """Per token, the share of the power that is not in steady tones: near 0 for hum, 1 for speech.

    A bin that holds a steady tone turns by the same angle in equal times, so three evenly spaced
    values satisfy first * last = middle ** 2. No voice holds its phase over that long.
    """

    SPACING_TOKENS = 5  # 100 ms: whole periods of both 50 and 60 Hz mains

    def __init__(self) -> None:
        super().__init__()
        self.total = Basis(bases.de_emphasised_sum)

    def forward(self, kaldi: Tensor, past: Past = None) -> tuple[Tensor, Past]:
        spaced, past = windows(kaldi[:, 1::FRAMES_PER_TOKEN], past, 3, self.SPACING_TOKENS)
        real, imaginary = spaced.chunk(2, -1)
        (a, b, c), (ai, bi, ci) = real.chunk(3, 2), imaginary.chunk(3, 2)
        middle = b * b + bi * bi
        miss_real = a * c - ai * ci - (b * b - bi * bi)
        miss_imaginary = a * ci + ai * c - 2 * b * bi
        miss = torch.sqrt(miss_real * miss_real + miss_imaginary * miss_imaginary)
        share: Tensor = (self.total(miss) + 1) / (self.total(middle) + 1)
        return share.flatten(1), past
