"""Random excerpts of the corpora, cut on the device that trains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from meanvc_core.training.chance import uniform
from meanvc_core.training.config import CorpusShare
from meanvc_core.training.corpus import FULL_SCALE, Recording, read_corpus
from meanvc_core.units import SAMPLE_RATE, Samples

SINC_REACH = 12
CLIPS, CLIP_SAMPLES = 100, 6 * SAMPLE_RATE


class Excerpts(NamedTuple):
    """Two stretches of the same recording, which overlap only if it is too short for both."""

    speech: Tensor
    reference: Tensor
    snr_db: Tensor  # [B, 1]


def draw_shares(recordings: Sequence[Recording]) -> Tensor:
    """How often to draw each. Long ones count for little more, or their voices are memorised."""
    lengths = torch.tensor([recording.sample_count for recording in recordings])
    snr_db = torch.tensor([recording.snr_db for recording in recordings])
    shares = lengths.sqrt() * ((snr_db - 20) / 20).clamp(0.2, 1)
    return shares / shares.sum()


class Sampler(nn.Module):
    samples: Tensor
    starts: Tensor
    lengths: Tensor
    snr_db: Tensor
    cumulative_share: Tensor

    def __init__(self, sources: Sequence[CorpusShare]) -> None:
        super().__init__()
        corpora = [read_corpus(source.folder) for source in sources]
        recordings = [recording for corpus in corpora for recording in corpus.recordings]
        lengths = torch.tensor([recording.sample_count for recording in recordings])
        pairs = zip(sources, corpora, strict=True)
        shares = torch.cat([source.share * draw_shares(c.recordings) for source, c in pairs])
        tables = {
            "samples": torch.from_numpy(np.concatenate([corpus.samples for corpus in corpora])),
            "starts": lengths.cumsum(0) - lengths,
            "lengths": lengths,
            "snr_db": torch.tensor([recording.snr_db for recording in recordings]),
            "cumulative_share": shares.cumsum(0) / shares.sum(),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def forward(self, speed: Tensor, speech_samples: int, reference_samples: int) -> Excerpts:
        """One example for each row of `speed` [B, 1], which moves pitch and formants together."""
        chosen = torch.searchsorted(self.cumulative_share[:-1], uniform(speed, 0, 1))
        start, length = self.starts[chosen], self.lengths[chosen]
        first = length * uniform(speed, 0, 1)
        slack = (length - speed * (speech_samples + reference_samples)).clamp(min=0)
        second = first + speed * speech_samples + slack * uniform(speed, 0, 1)
        return Excerpts(
            self.read(start, length, first.long(), speed, speech_samples),
            self.read(start, length, second.long(), speed, reference_samples),
            self.snr_db[chosen],
        )

    def clips(self) -> list[Samples]:
        """From all over the corpora, to calibrate a model by."""
        starts = range(0, len(self.samples), max(len(self.samples) // CLIPS, CLIP_SAMPLES))
        return [(self.samples[at : at + CLIP_SAMPLES] / FULL_SCALE).cpu().numpy() for at in starts]

    def read(
        self, start: Tensor, length: Tensor, offset: Tensor, speed: Tensor, count: int
    ) -> Tensor:
        """Windowed-sinc resampling, to [B, count]. A recording's end joins its beginning."""
        time = speed.double() * torch.arange(count, device=speed.device)
        taps = torch.arange(1 - SINC_REACH, 1 + SINC_REACH, device=speed.device)
        places = ((offset + time.long())[..., None] + taps) % length[..., None] + start[..., None]
        lag = taps - time.frac().float()[..., None]
        band = speed.reciprocal().clamp(max=1)[..., None]
        window = 0.5 + 0.5 * torch.cos(lag * (torch.pi / SINC_REACH))
        return (self.samples[places] * band * torch.sinc(band * lag) * window).sum(-1) / FULL_SCALE
