"""How far a voice is from a reference, in a frozen listener's features, such as the teacher's.

Plain averages of two utterances mostly compare what they happen to say, so each token is compared
with the reference's tokens of the same sound. Nothing is learned: there is no verifier to fool,
and no list of speakers to memorise.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from meanvc_core.training.losses import time_mean, weighted_mean

MATCH_TEMPERATURE, SAME_SOUND_TEMPERATURE = 4, 8
SHRINKAGE = 0.25  # keeps whitening from magnifying directions that hold only noise


class Utterance(NamedTuple):
    voice: Tensor  # [B, T, width], from the listener
    content: Tensor  # [B, T, 64], from the model


class Likeness(nn.Module):
    whitening: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("whitening", torch.eye(width), persistent=False)

    def calibrate(self, voices: Tensor) -> None:
        """Discounts the directions in which one speaker varies, as seen in [B, T, width]."""
        within = (voices - voices.mean(1, keepdim=True)) / _spread(voices)
        variances, axes = torch.linalg.eigh(within.flatten(0, 1).T.cov().cpu())
        self.whitening.copy_(axes * (variances + SHRINKAGE).rsqrt())

    def forward(self, made: Utterance, reference: Utterance, speaking: Tensor) -> dict[str, Tensor]:
        """The gap overall, what is left of it sound by sound, and the gap in variety."""
        matches = (made.content @ reference.content.mT / MATCH_TEMPERATURE).softmax(-1)
        centre, spread = reference.voice.mean(1, keepdim=True), _spread(reference.voice)
        counterpart = matches @ (reference.voice - centre)
        gap = ((made.voice - centre - counterpart) / spread @ self.whitening).float()
        overall = time_mean(gap, speaking)
        alike = (made.content @ made.content.mT / SAME_SOUND_TEMPERATURE).softmax(-1)
        by_sound = (alike @ gap - overall).square().mean(-1, keepdim=True)
        variety = (_spread(made.voice) / spread).log().square()
        return {
            "likeness": overall.square().mean(),
            "pronunciation": weighted_mean(by_sound, speaking),
            "variety": weighted_mean(variety, speaking.mean(1, keepdim=True) ** 2),
        }


def _spread(voice: Tensor) -> Tensor:
    return (voice.var(1, keepdim=True) + 1e-4).sqrt()
