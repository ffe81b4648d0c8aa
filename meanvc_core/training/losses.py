"""The measures that training lowers. Each returns a scalar unless it says otherwise."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.nn.sequence import windows
from meanvc_core.training.spectra import MelAverage, hann_frames, level_of, squared
from meanvc_core.units import FRAMES_PER_TOKEN

FORETOLD_TOKENS = 3
PAUSE_WEIGHT = 0.2  # pauses count too, or words could be invented in them
LEVEL_FREEDOM = 0.12  # about 2 dB


class SpectrumLoss(nn.Module):
    """Log spectral distance. No window resolves single pulses, whose timing cannot be known."""

    SIZES = (256, 512, 1024, 2048)
    FINE_FROM = 512

    def __init__(self) -> None:
        super().__init__()
        self.averages = nn.ModuleList(MelAverage(max(size, self.FINE_FROM)) for size in self.SIZES)

    def forward(self, made: Tensor, real: Tensor) -> Tensor:
        both, distances = torch.cat([made, real]), []
        for size, average in zip(self.SIZES, self.averages, strict=True):
            frames = hann_frames(both, size, size // 4, lead=size // 2)
            power = squared(torch.fft.rfft(frames, max(size, self.FINE_FROM))) / size
            distances.append(_log_distance(average(power) + 1e-9))
            if size >= self.FINE_FROM:
                distances.append(0.3 * _log_distance(power[..., : size // 4] + 1e-7))
        return torch.stack(distances).sum() / len(self.SIZES)


def _log_distance(power: Tensor) -> Tensor:
    """Between the magnitudes of a batch's two halves."""
    made, real = power.log().chunk(2)
    return (made - real).abs().mean() / 2


def least_squares(score: Tensor, wanted: float) -> Tensor:
    return (score - wanted).square().mean()


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.expand_as(values).sum() + 1e-3)


def time_mean(values: Tensor, weights: Tensor) -> Tensor:
    """[B, T, D] under weights [B, T, 1] to [B, 1, D]. It tends to 0 where little has weight."""
    return (values * weights).sum(1, keepdim=True) / (weights.sum(1, keepdim=True) + 1)


def is_speaking(level: Tensor, gain: Tensor) -> Tensor:
    """[B, T, 1] from 0 to 1, for frames' levels [B, 2 T, 1] that were raised by `gain` [B, 1]."""
    return (level[:, ::FRAMES_PER_TOKEN] - gain.log()[..., None] / 2 + 0.7).clamp(0, 1)


def phonetic(words: Tensor, real_words: Tensor) -> Tensor:
    """The teacher's features, less what position or a speaker's constant colour explains."""
    real = real_words - real_words.mean(1, keepdim=True)
    by_position = real.mean(0)
    return (words - words.mean(1, keepdim=True) - by_position) / (real - by_position).std((0, 1))


def cosine_distance(made: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """Of [B, T, D], under weights [B, T, 1]."""
    distance = 1 - functional.cosine_similarity(made.float(), wanted, dim=-1)
    return weighted_mean(distance[..., None], weights)


def distillation(predicted: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """Each content token tells the newest sound that it has heard, and those just before.

    The earlier ones are surer, and a decoder with look-ahead can use them.
    """
    recent, _ = windows(wanted[:, 1:], None, FORETOLD_TOKENS)
    length = recent.shape[1]
    return cosine_distance(predicted[:, :length], recent.flatten(2), weights[:, :length])


def loudness(wave: Tensor, level: Tensor) -> Tensor:
    """Output follows the input's level, with room for the target's own balance of sounds."""
    # The first frames are still fading in, and the last are cut short.
    excess = (level_of(wave) - level)[:, 2:-4]
    drift = time_mean(excess, (level[:, 2:-4] + 0.5).clamp(min=0).square())
    return (excess.abs() - LEVEL_FREEDOM).relu().mean() + drift.abs().mean() / 2
