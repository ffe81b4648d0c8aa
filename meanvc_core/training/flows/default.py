"""The default model's decoder as a mean flow. It starts as the regressor that it was."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.nn.decoder import Decoder, Schedule
from meanvc_core.nn.encoders import Prosody, prosody_of
from meanvc_core.nn.export import export_bundle
from meanvc_core.nn.model import SCHEDULES, VoiceConverter
from meanvc_core.training.acceleration import profile_of_step
from meanvc_core.training.batch import Batch
from meanvc_core.training.examples import Examples, describe, voice_of
from meanvc_core.training.flows.base import Flow
from meanvc_core.training.mean_flow import Field
from meanvc_core.units import FRAMES_PER_TOKEN, HOP_SAMPLES, Samples

RESIDUAL_VARIANCE = 0.06  # of a true mel about the regressor's


class DefaultFlow(Flow):
    def __init__(self, model: VoiceConverter) -> None:
        super().__init__()
        self.model, self.schedule = model, SCHEDULES["fast"]
        model.decoder.take_noise()

    @property
    def dit(self) -> Decoder:
        return self.model.decoder

    def take_turn(self, index: int) -> None:
        self.schedule = SCHEDULES[profile_of_step(index)]

    def trained(self) -> list[nn.Parameter]:
        return list(self.dit.parameters())

    def hear(self, batch: Batch, round_trips: float) -> Examples:
        return describe(self.model, batch, round_trips)

    def field(self, examples: Examples, dropped: Tensor | None = None) -> Field:
        """The network says where the flow ends, so one step from pure noise is just its output."""

        def velocity(noisy: Tensor, t: Tensor, r: Tensor) -> Tensor:
            guess = decode(self.model, examples, self.schedule, noisy, (t, r))
            t = t[:, None, None]
            # The best linear use of the noisy mel, so that the network need not learn to copy it.
            trust = (1 - t) * RESIDUAL_VARIANCE / ((1 - t) ** 2 * RESIDUAL_VARIANCE + t * t)
            return (noisy - guess - trust * (noisy - (1 - t) * guess)) / t

        return velocity

    def speak(self, examples: Examples, mel: Tensor) -> Tensor:
        return vocode(self.model, prosody_of(examples), mel)

    def write_bundle(self, name: str, speech: Sequence[Samples], folder: Path) -> bool:
        export_bundle(self.model, name, speech, folder)
        return True


def decode(
    model: VoiceConverter,
    examples: Examples,
    schedule: Schedule,
    noisy: Tensor | None = None,
    times: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The decoder's mel less its level, in line with the examples whatever its look-ahead."""
    wait = FRAMES_PER_TOKEN * schedule.future

    def longer(x: Tensor, rows: int = wait) -> Tensor:
        return functional.pad(x.mT, (0, rows), "replicate").mT if rows else x

    prosody = prosody_of(examples)
    mel, _ = model.decoder(
        longer(examples["content"], schedule.future),
        Prosody(*map(longer, prosody)),
        voice_of(model, examples, times),
        schedule,
        noisy=None if noisy is None else longer(noisy),
    )
    aligned: Tensor = mel[:, wait:] - prosody.level
    return aligned


def vocode(model: VoiceConverter, prosody: Prosody, mel: Tensor) -> Tensor:
    """From a mel less its level."""
    noise = torch.randn(len(mel), mel.shape[1] * HOP_SAMPLES, device=mel.device)
    wave: Tensor = model.vocoder(mel + prosody.level, prosody, noise)[0]
    return wave
