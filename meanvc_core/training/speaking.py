"""The model's passes over a batch: each source is said in another voice, and again in its own."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.decoder import Conditioning, Schedule
from meanvc_core.nn.encoders import Prosody
from meanvc_core.nn.frontend import power
from meanvc_core.nn.model import LAG_SAMPLES, VoiceConverter
from meanvc_core.nn.timbre import Timbre
from meanvc_core.runtime.pitch import HIGHEST_HZ, LOWEST_HZ, SURELY_VOICED
from meanvc_core.runtime.reference import MIN_VOICED_SHARE
from meanvc_core.training.augment import disguise
from meanvc_core.training.batch import SPARE_TOKENS, Batch
from meanvc_core.training.chance import happens, uniform
from meanvc_core.training.config import BatchConfig
from meanvc_core.training.losses import time_mean
from meanvc_core.units import FRAMES_PER_TOKEN, TOKEN_SAMPLES

USUAL_HZ = 160
CORRECTED_SHARE = 0.9  # the other stages need a decoder that also does without
MOST_BLUR = 0.5  # noise on the content hides what is left in it of the source's voice


class Spoken(NamedTuple):
    """Each is as long as `Batch.clean` or `Batch.clean_reference`, and aligned with it."""

    converted: Tensor  # row b is in the voice of `partner`'s row b
    rebuilt: Tensor
    rebuilt_mel: Tensor
    expected_mel: Tensor  # of the reference, by the corrector
    content: Tensor
    content_of_converted: Tensor
    reference_content: Tensor
    level: Tensor
    has_voice: Tensor  # [B, 1, 1]: 0 where the reference is nearly all pause


def partner(rows: Tensor) -> Tensor:
    """For each example, the one whose voice it is converted to."""
    return rows.roll(1, 0)


def blurred(content: Tensor) -> Tensor:
    return content + uniform(content, 0, MOST_BLUR)[..., None] * torch.randn_like(content)


def speak(model: VoiceConverter, batch: Batch, schedule: Schedule, config: BatchConfig) -> Spoken:
    with torch.no_grad():
        spectra, _ = model.front(batch.source)
        prosody = model.prosody(spectra.low_band, spectra.fbank)[0].decode()
        disguised = model.front.fbank(disguise(power(spectra.kaldi)))
        reference, _ = model.analyse(batch.reference)
    content, _ = model.content(disguised)
    timbre, reference_level = model.timbre_of(reference), reference.prosody.level
    with torch.no_grad():
        rehearsed = model.rehearse(reference, timbre)
        correction = model.correction(batch.reference, reference_level, rehearsed)
        correction = correction * happens(content, CORRECTED_SHARE)[..., None, None]

    moved = at_pitch(prosody, partner(usual_pitch(reference.prosody)))
    other_voice = model.decoder.condition(Timbre(*map(partner, timbre)), partner(batch.cleanness))
    other_voice = other_voice._replace(correction=partner(correction))
    steered = torch.lerp(content.detach(), content, config.content_feedback)
    _, converted = say(model, steered, moved, other_voice, schedule)

    # MeanVoiceFlow2's conditioning augmentation: content heard in another voice cannot tell the
    # decoder whose voice to rebuild. Rebuilding never trains the encoder, as that rewards leaks.
    again = hear_again(model, converted.detach(), content)
    mixed = torch.where(happens(content, config.round_trips)[..., None], again, content).detach()
    own_voice = model.decoder.condition(timbre, batch.cleanness)._replace(correction=correction)
    mel, rebuilt = say(model, mixed, prosody, own_voice, schedule)
    content, again = content[:, :-SPARE_TOKENS], again[:, :-SPARE_TOKENS]
    level = prosody.level[:, : mel.shape[1]]
    has_voice = (reference.prosody.voicing.mean(1, keepdim=True) > MIN_VOICED_SHARE).float()
    expected = model.decoder.corrector.expect(rehearsed, reference_level)
    return Spoken(
        converted, rebuilt, mel, expected, content, again, reference.content, level, has_voice
    )


def say(
    model: VoiceConverter, content: Tensor, prosody: Prosody, voice: Conditioning, plan: Schedule
) -> tuple[Tensor, Tensor]:
    """Mel frames and a wave, without the spare tokens or the wait for look-ahead."""
    tokens = content.shape[1] - SPARE_TOKENS
    frames = FRAMES_PER_TOKEN * tokens
    noisy = content.new_empty(*prosody.level.shape[:2], MEL_BANDS).normal_()
    mel, _ = model.decoder(blurred(content), prosody, voice, plan, noisy=noisy)
    mel = mel.narrow(1, FRAMES_PER_TOKEN * plan.future, frames)
    noise = torch.randn(len(mel), tokens * TOKEN_SAMPLES, device=mel.device)
    wave, _ = model.vocoder(mel, Prosody(*(part[:, :frames] for part in prosody)), noise)
    return mel, wave


def hear_again(model: VoiceConverter, wave: Tensor, content: Tensor) -> Tensor:
    """The content of an output, completed from `content` where the output ends too soon."""
    missing = LAG_SAMPLES // TOKEN_SAMPLES + SPARE_TOKENS
    spectra, _ = model.front(functional.pad(wave[:, LAG_SAMPLES:], (0, missing * TOKEN_SAMPLES)))
    again, _ = model.content(spectra.fbank)
    return torch.cat([again[:, :-missing], content[:, -missing:]], 1)


def at_pitch(prosody: Prosody, usual_hz: Tensor) -> Prosody:
    pitch_hz = prosody.pitch_hz * usual_hz / usual_pitch(prosody)
    return prosody._replace(pitch_hz=pitch_hz.clamp(LOWEST_HZ, HIGHEST_HZ))


def usual_pitch(prosody: Prosody) -> Tensor:
    """[B, 1, 1] in hertz: the geometric mean over voiced frames."""
    voiced = (prosody.voicing > SURELY_VOICED).float()
    return USUAL_HZ * time_mean((prosody.pitch_hz / USUAL_HZ).log(), voiced).exp()
