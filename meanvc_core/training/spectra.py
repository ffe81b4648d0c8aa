"""Spectra for augmentation and losses. Unlike the model's front end, they may look ahead."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.bases import TARGET_WINDOW, mel_means
from meanvc_core.nn.frontend import TargetMel
from meanvc_core.nn.sequence import windows
from meanvc_core.units import FRAMES_PER_TOKEN, HOP_SAMPLES, TOKEN_SAMPLES


def hann_frames(wave: Tensor, size: int, hop: int, lead: int) -> Tensor:
    """[B, N] to [B, N / hop, size]. The first frame starts `lead` samples before the wave."""
    frames = functional.pad(wave, (lead, size - hop - lead)).unfold(-1, size, hop)
    return frames * torch.hann_window(size, device=wave.device)


def stft(wave: Tensor, size: int) -> Tensor:
    """Complex [B, frames, size / 2 + 1], four frames to a window."""
    spectrum: Tensor = torch.fft.rfft(hann_frames(wave, size, size // 4, lead=size // 2))
    return spectrum


def inverse_stft(spectrum: Tensor) -> Tensor:
    """Undoes `stft`, but for a fade over half a window at each end."""
    frames = torch.fft.irfft(spectrum)
    size = frames.shape[-1]
    frames = frames * torch.hann_window(size, device=frames.device) / 1.5
    recent, _ = windows(functional.pad(frames, (0, 0, 0, 2)), None, 4)
    quarters = torch.unflatten(recent, -1, (4, size // 4)).flip(2)
    return quarters.diagonal(dim1=2, dim2=3).sum(-1)[:, 2:].flatten(1)


def squared(spectrum: Tensor) -> Tensor:
    """Power, with a gradient at zero too."""
    return torch.view_as_real(spectrum).square().sum(-1)


def read_between(values: Tensor, places: Tensor) -> Tensor:
    """`values` [B, F, bins] at the fractional bins `places` [B, bins]."""
    places = places.clamp(0, values.shape[-1] - 1.001)[:, None].expand_as(values)
    below = places.long()
    return torch.lerp(values.gather(-1, below), values.gather(-1, below + 1), places - below)


def level_of(wave: Tensor) -> Tensor:
    """[B, F, 1] on the scale of `Prosody.level`, in line with `mel_of`."""
    frames = hann_frames(wave, TARGET_WINDOW, HOP_SAMPLES, lead=TARGET_WINDOW // 2 - HOP_SAMPLES)
    return ((frames.square().mean(-1, keepdim=True) + 4e-10).log() / 2 + 5) / 2


def mel_of(wave: Tensor) -> Tensor:
    """The mel frames [B, F, 80] from which the vocoder should make this wave."""
    mel: Tensor = _target_mel(wave.device)(functional.pad(wave, (0, TOKEN_SAMPLES)))[0]
    return mel[:, FRAMES_PER_TOKEN:]


@cache
def _target_mel(device: torch.device) -> TargetMel:
    return TargetMel().to(device)


class MelAverage(nn.Module):
    """The mean of a spectrum in each of 80 mel bands."""

    bands: Tensor

    def __init__(self, fft_size: int) -> None:
        super().__init__()
        bands = torch.tensor(mel_means(fft_size), dtype=torch.float32)
        self.register_buffer("bands", bands, persistent=False)

    def forward(self, spectrum: Tensor) -> Tensor:
        return spectrum @ self.bands
