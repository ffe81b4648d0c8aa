"""Samples to the spans of Kaldi filter banks that the conformer reads."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from meanvc_core import bases
from meanvc_core.nn.basis import Basis
from meanvc_core.nn.frontend import power
from meanvc_core.nn.sequence import Past, windows
from meanvc_core.units import HOP_SAMPLES

SPAN_FRAMES, SPAN_STRIDE = 7, 4
LEAST_POWER = 2.0**-23
# Spans end where chunks end, so a stream is framed as a file that starts with this much silence.
LEAD_SAMPLES = bases.KALDI_WINDOW + (SPAN_FRAMES - SPAN_STRIDE - 1) * HOP_SAMPLES


class FbankState(NamedTuple):
    hops: Past = None
    frames: Past = None


class Fbank(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.spectrum = Basis(bases.kaldi_spectrum)
        self.bands = Basis(bases.kaldi_bands)

    def forward(self, wave: Tensor, state: FbankState) -> tuple[Tensor, FbankState]:
        """[B, 640 N] samples to [B, N, 7, 80]."""
        hops = wave.reshape(wave.shape[0], -1, HOP_SAMPLES)
        recent, past_hops = windows(hops, state.hops, math.ceil(bases.KALDI_WINDOW / HOP_SAMPLES))
        frames = self.of_frames(recent.flatten(2)[..., -bases.KALDI_WINDOW :])
        silence = math.log(LEAST_POWER)  # what the zeros before a stream must stand for
        spans, past = windows(frames - silence, state.frames, SPAN_FRAMES, stride=SPAN_STRIDE)
        return spans + silence, FbankState(past_hops, past)

    def of_frames(self, frames: Tensor) -> Tensor:
        """[..., 400] samples to [..., 80]."""
        bands: Tensor = self.bands(power(self.spectrum(frames)))
        return bands.clamp(min=LEAST_POWER).log()
