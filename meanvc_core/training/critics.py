"""Discriminators: of how real a wave sounds, and of whether it is the right person speaking."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.convnext import ConvNeXt
from meanvc_core.nn.sequence import as_tokens
from meanvc_core.training.spectra import squared, stft
from meanvc_core.units import FRAMES_PER_TOKEN

CHANNELS = 8  # the fewest that tensor cores accept, so inputs are folded to this many
Size = tuple[int, int]


class Verdict(NamedTuple):
    score: Tensor  # 1 for real, 0 for made
    features: list[Tensor]


class _ImageCritic(nn.Module):
    def __init__(
        self, widths: Sequence[int], kernels: Sequence[Size], strides: Sequence[Size]
    ) -> None:
        super().__init__()
        shapes = zip(pairwise([CHANNELS, *widths, CHANNELS]), kernels, strides, strict=True)
        self.layers = nn.ModuleList(
            weight_norm(nn.Conv2d(*channels, kernel, stride, (kernel[0] // 2, kernel[1] // 2)))
            for channels, kernel, stride in shapes
        )

    def judge(self, image: Tensor) -> Verdict:
        *hidden, last = self.layers
        features = [image.contiguous(memory_format=torch.channels_last)]
        for layer in hidden:
            features.append(functional.leaky_relu(layer(features[-1]), 0.1))
        # As they lie in memory, or their gradients come back in an order that is slow to add.
        flat = [feature.movedim(1, -1).flatten(1) for feature in features[1:]]
        return Verdict(last(features[-1])[:, 0].float(), flat)


class SpectrumCritic(_ImageCritic):
    """Looks at a compressed complex spectrogram, so at phase as well as magnitude."""

    def __init__(self, fft_size: int) -> None:
        kernels = [(3, 5)] * 3 + [(3, 3)] * 2
        super().__init__((32, 64, 64, 64), kernels, [(1, 1), (1, 2), (2, 2), (1, 1), (1, 1)])
        self.fft_size = fft_size

    def forward(self, wave: Tensor) -> Verdict:
        spectrum = stft(wave, self.fft_size)[..., :-1] / self.fft_size**0.5
        power = squared(spectrum) + 1e-9
        compressed = torch.view_as_real(spectrum) * (4 * power**-0.35)[..., None]
        height = torch.linspace(-1, 1, power.shape[-1], device=wave.device).expand_as(power)
        planes = torch.stack([*compressed.unbind(-1), power.log() / 6 + 2, height], -1)
        return self.judge(planes.reshape(*power.shape[:2], -1, CHANNELS).movedim(-1, 1))


class PeriodCritic(_ImageCritic):
    """Looks at every `period`th sample (HiFi-GAN; Kong et al., 2020)."""

    def __init__(self, period: int) -> None:
        kernels = [(3, 1), (5, 1), (5, 1), (5, 1), (3, 1)]
        super().__init__((64, 128, 256, 256), kernels, [(1, 1), (3, 1), (3, 1), (1, 1), (1, 1)])
        self.period = period

    def forward(self, wave: Tensor) -> Verdict:
        fold = CHANNELS * self.period
        rows = wave[:, : wave.shape[1] - wave.shape[1] % fold]
        return self.judge(10 * rows.reshape(len(wave), -1, CHANNELS, self.period).transpose(1, 2))


def wave_critics() -> nn.ModuleList:
    return nn.ModuleList([*map(SpectrumCritic, (128, 512, 1024)), *map(PeriodCritic, (1, 2, 3, 5))])


class VoiceCritic(nn.Module):
    """A projection discriminator (Miyato and Koyama, 2018), told the voice by the teacher."""

    def __init__(self, voice_width: int) -> None:
        super().__init__()
        self.trunk = ConvNeXt(FRAMES_PER_TOKEN * MEL_BANDS, 256, 512, (1, 1, 2, 1))
        self.direction = nn.Linear(voice_width, 256)

    def forward(self, fbank: Tensor, voice: Tensor) -> Tensor:
        """Filter banks [B, 2 T, 80] and a summary of a voice [B, width] to scores [B, T]."""
        traits, _ = self.trunk(as_tokens(fbank))
        scores: Tensor = (traits * self.direction(voice)[:, None]).sum(-1) / 32
        return scores
