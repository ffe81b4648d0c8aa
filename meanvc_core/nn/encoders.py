"""What is said and how: the causal encoders of content and prosody."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.bases import LOW_BAND_BINS, MEL_BANDS
from meanvc_core.nn.convnext import ConvNeXt, ConvNeXtState
from meanvc_core.nn.sequence import as_frames, as_tokens
from meanvc_core.units import FRAMES_PER_TOKEN

CONTENT_WIDTH = 64
PITCH_BINS, LOWEST_PITCH_HZ, BINS_PER_OCTAVE = 193, 50.0, 48


class ContentEncoder(nn.Module):
    """Filter banks [B, 2 T, 80] to a phonetic bottleneck [B, T, 64]."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = ConvNeXt(FRAMES_PER_TOKEN * MEL_BANDS, 384, 1024, (1, 1, 2, 4, 1, 2, 4, 1))
        self.phonetic = nn.Linear(384, CONTENT_WIDTH)

    def forward(self, fbank: Tensor, state: ConvNeXtState = None) -> tuple[Tensor, ConvNeXtState]:
        x, state = self.trunk(as_tokens(fbank), state)
        return functional.layer_norm(self.phonetic(x).float(), (CONTENT_WIDTH,)), state


class Prosody(NamedTuple):
    """Each is [B, F, 1]."""

    pitch_hz: Tensor
    voicing: Tensor  # a probability
    level: Tensor  # of the speech without its noise: (log RMS + 5) / 2

    @property
    def octaves(self) -> Tensor:
        """Pitch as the networks read it: twice the octaves above 160 Hz."""
        # In double precision, vector and scalar logarithms round to the same single value.
        return ((self.pitch_hz.double() / 160).log() * (2 / math.log(2))).float()


def prosody_of(named: Mapping[str, Tensor]) -> Prosody:
    """Graphs and training examples both hold it as one tensor, [B, F, 3]."""
    return Prosody(*named["prosody"].chunk(3, -1))


class ProsodyLogits(NamedTuple):
    pitch: Tensor  # [B, F, 193]
    voicing: Tensor  # [B, F, 1]
    level: Tensor  # [B, F, 1]

    def decode(self) -> Prosody:
        """Pitch is the expected value over the nine bins around the likeliest one."""
        bins = torch.arange(PITCH_BINS, device=self.pitch.device, dtype=torch.float32)
        distant = (bins - self.pitch.argmax(-1, keepdim=True)).abs() > 4
        weights = (self.pitch - 1e4 * distant).softmax(-1)
        expected = weights.double() @ bins.double()[:, None]
        pitch_hz = LOWEST_PITCH_HZ * (expected * (math.log(2) / BINS_PER_OCTAVE)).exp()
        return Prosody(pitch_hz.float(), self.voicing.sigmoid(), self.level)


class ProsodyEncoder(nn.Module):
    """The low band [B, F, 160] and filter banks [B, F, 80] to pitch, voicing and level."""

    def __init__(self) -> None:
        super().__init__()
        inputs = FRAMES_PER_TOKEN * (LOW_BAND_BINS + MEL_BANDS)
        self.trunk = ConvNeXt(inputs, 256, 512, (1, 1, 2, 4))
        self.head = nn.Linear(256, FRAMES_PER_TOKEN * (PITCH_BINS + 2))

    def forward(
        self, low_band: Tensor, fbank: Tensor, state: ConvNeXtState = None
    ) -> tuple[ProsodyLogits, ConvNeXtState]:
        x, state = self.trunk(as_tokens(torch.cat([low_band, fbank], -1)), state)
        logits = torch.split(as_frames(self.head(x).float()), [PITCH_BINS, 1, 1], -1)
        return ProsodyLogits(*logits), state
