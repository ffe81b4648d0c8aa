"""What a voice's tokens miss, learnt at enrolment in closed form.

The decoder says the reference back in the reference's own voice. Where the recording differs from
what is usual for those sounds, the difference is this speaker's. A ridge regression from the
decoder's last layer to that difference then corrects all that is said in the voice.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.attention import split_heads
from meanvc_core.nn.sequence import as_frames, as_tokens
from meanvc_core.units import FRAMES_PER_TOKEN

FEATURES = 48
STIFFNESS = 20  # the ridge's penalty: a few seconds of speech must not bend the voice far
USUAL_STIFFNESS = 10
PAUSE_LEVEL, SPEECH_LEVEL = -0.7, -0.3
MOST_DRIFT, DRIFT_REACH = 0.3, 4  # 5 dB, and the bands on each side that share a band's fate
NEWTON_STEPS = 22  # each squares the error: enough for the longest reference
LOG_POWER = 4  # a mel's values times this are the natural logarithm of power


class Equations(NamedTuple):
    """Sums over a reference, in any pieces. After the features comes a constant, for the means."""

    gram: Tensor  # [B, 1, 49, 49]
    moment: Tensor  # [B, 2, 49, 80]: for each frame of a token

    def solve(self) -> Tensor:
        """The correction, [B, 2, 48, 80]."""
        gram, moment = self.gram[..., :-1, :-1].double(), self.moment[..., :-1, :].double()
        # A band that is far off throughout, as on a telephone, tells of the line and not the voice.
        drift = self.moment[:, :, -1].abs() / (self.gram[:, :, -1, -1:] + 1e-3)
        drift = functional.max_pool1d(drift, 2 * DRIFT_REACH + 1, 1, DRIFT_REACH)
        trust = (2 - drift / MOST_DRIFT).clamp(0.0, 1.0)[:, :, None]
        return (_stiffened_inverse(gram) @ moment).float() * trust


def _stiffened_inverse(gram: Tensor) -> Tensor:
    """Of gram + I, by Newton and Schulz's products: ONNX and CUDA graphs can hold no solver."""
    identity = torch.eye(FEATURES, dtype=gram.dtype, device=gram.device)
    matrix = gram + identity
    inverse = identity / (matrix * identity).sum((-2, -1), keepdim=True)
    for _ in range(NEWTON_STEPS):
        inverse = inverse @ (2 * identity - matrix @ inverse)
    return inverse


def background(mel: Tensor, level: Tensor) -> Tensor:
    """[B, 1, 80]: a recording's noise. Where a gate emptied the pauses, speech still shows it."""
    in_pauses = _power_mean(mel, level < PAUSE_LEVEL, 2)
    under_speech = _power_mean(mel, level > SPEECH_LEVEL, -8)
    return torch.maximum(in_pauses, under_speech)


def _power_mean(mel: Tensor, chosen: Tensor, order: int) -> Tensor:
    """Over time. Of a negative order, it is near the least."""
    total = ((order * mel).exp() * chosen).sum(1, keepdim=True)
    return (total / (chosen.float().sum(1, keepdim=True) + 1) + 1e-6).log() / order


class Corrector(nn.Module):
    """It does nothing until it has been calibrated."""

    axes: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.zeros(width, FEATURES))
        self.usual = nn.Linear(width, FRAMES_PER_TOKEN * MEL_BANDS, bias=False)

    def forward(self, hidden: Tensor, level: Tensor, correction: Tensor) -> Tensor:
        """What to add to the mel [B, 2 T, 80]. It fades with the level, so pauses stay clean."""
        # A product for each frame, so that rounding is the same in any batch or length of step.
        change = (hidden @ self.axes)[:, :, None, None] @ correction[:, None]
        frames = change.float().reshape(hidden.shape[0], -1, MEL_BANDS)
        return frames * (level + 0.5).clamp(0.0, 1.0)

    def expect(self, hidden: Tensor, level: Tensor) -> Tensor:
        """The mean of real mels. The decoder's own is sharper, and undoing that would dull it."""
        return as_frames(self.usual(hidden).float()) + level

    def equations(self, hidden: Tensor, level: Tensor, mel: Tensor, noise: Tensor) -> Equations:
        """Bands that `noise` drowns count for nothing, or the voice would take on its hiss."""
        speech = (LOG_POWER * self.expect(hidden, level)).exp()
        heard = speech + (LOG_POWER * noise).exp()
        surprise = as_tokens((mel - heard.log() / LOG_POWER) * speech / heard)
        weights = (as_tokens(level).mean(-1, keepdim=True) + 1).clamp(0.1, 1.0)
        with torch.autocast(hidden.device.type, enabled=False):
            features = torch.cat([hidden.float() @ self.axes * weights, weights], -1)[:, None]
            by_frame = split_heads(surprise * weights, MEL_BANDS)
            return Equations(features.mT @ features, features.mT @ by_frame)

    @torch.no_grad()
    def calibrate(self, hidden: Tensor, mel: Tensor) -> None:
        """From many speakers' last layers [N, width], and their mels less the level [N, 160]."""
        hidden = hidden.double().cpu()
        gram = hidden.T @ hidden
        self.axes.copy_(torch.linalg.eigh(gram).eigenvectors[:, -FEATURES:] / STIFFNESS**0.5)
        stiffened = gram + USUAL_STIFFNESS * torch.eye(len(gram))
        self.usual.weight.copy_(torch.linalg.solve(stiffened, hidden.T @ mel.double().cpu()).T)
