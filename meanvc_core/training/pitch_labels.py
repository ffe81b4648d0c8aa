"""The pitch of clean speech by YIN (de Cheveigné and Kawahara, 2002), for training a tracker."""

import torch
from torch import Tensor
from torch.nn import functional

from meanvc_core.runtime.pitch import HIGHEST_HZ, LOWEST_HZ
from meanvc_core.units import HOP_SAMPLES, SAMPLE_RATE

WINDOW, LONGEST, SHORTEST = 400, int(SAMPLE_RATE / LOWEST_HZ), int(SAMPLE_RATE / HIGHEST_HZ)
NEARLY_AS_GOOD, VOICED_BELOW, QUIETEST_POWER = 0.1, 0.3, 1e-7


def pitch_labels(wave: Tensor) -> tuple[Tensor, Tensor]:
    """Hertz, and whether it is voiced, [B, F, 1] each. Frame j is centred near 160 (j + 1)."""
    size = WINDOW + LONGEST + 1
    lead = (WINDOW + LONGEST // 3) // 2 - HOP_SAMPLES
    frames = functional.pad(wave, (lead, size - lead - HOP_SAMPLES)).unfold(-1, size, HOP_SAMPLES)
    spectra = torch.fft.rfft(frames, 1024) * torch.fft.rfft(frames[..., :WINDOW], 1024).conj()
    energy = functional.pad(frames.square().cumsum(-1), (1, 0))
    energy = energy[..., WINDOW:] - energy[..., :-WINDOW]  # of the window at each lag
    difference = energy[..., :1] + energy - 2 * torch.fft.irfft(spectra)[..., : LONGEST + 2]
    lags = torch.arange(LONGEST + 2, device=wave.device)
    relative = (difference * lags + 1e-9) / (difference.cumsum(-1) + 1e-9)

    before, at, after = (relative[..., SHORTEST + n : LONGEST + 1 + n] for n in (-1, 0, 1))
    # The shortest period that is nearly as good as the best, since its multiples are as good.
    dips = (at <= before) & (at <= after) & (at < at.amin(-1, keepdim=True) + NEARLY_AS_GOOD)
    chosen = dips.float().argmax(-1, keepdim=True)
    before, at, after = (x.gather(-1, chosen) for x in (before, at, after))
    between = ((before - after) / (2 * (before - 2 * at + after) + 1e-9)).clamp(-1, 1)
    voiced = (at < VOICED_BELOW) & (energy[..., :1] > WINDOW * QUIETEST_POWER)
    return SAMPLE_RATE / (SHORTEST + chosen + between), voiced
