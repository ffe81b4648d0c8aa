"""The default model from nothing. Each part learns from labels of its own, side by side."""

import torch
from torch import Tensor
from torch.nn import functional

from meanvc_core.nn.decoder import Schedule
from meanvc_core.nn.encoders import (
    BINS_PER_OCTAVE,
    LOWEST_PITCH_HZ,
    PITCH_BINS,
    Prosody,
    ProsodyLogits,
)
from meanvc_core.nn.frontend import power
from meanvc_core.nn.model import VoiceConverter
from meanvc_core.training import losses
from meanvc_core.training.acceleration import by_profile
from meanvc_core.training.augment import disguise
from meanvc_core.training.batch import Batch, draw_batch
from meanvc_core.training.config import PretrainConfig
from meanvc_core.training.objective import ONSET_SAMPLES, word_head
from meanvc_core.training.pitch_labels import pitch_labels
from meanvc_core.training.speaking import blurred
from meanvc_core.training.spectra import level_of, mel_of
from meanvc_core.training.stage import Learner, Terms
from meanvc_core.training.stages.converter import ConverterStage
from meanvc_core.training.teacher import Teacher
from meanvc_core.units import FRAMES_PER_TOKEN

WEIGHTS = {"distillation": 6, "pitch": 1, "voicing": 1, "level": 4, "mel": 10, "spectrum": 1}
GRADIENT_LIMIT = 2


class Pretrain(ConverterStage):
    def __init__(self, config: PretrainConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.config, self.model = config, VoiceConverter().to(device)
        self.teacher = Teacher.load(config.teacher).to(device)
        self.head = word_head(self.teacher).to(device)
        self.spectrum = losses.SpectrumLoss().to(device)
        model, rate = self.model, config.learning_rate
        quick = [
            Learner(p.parameters(), 2 * rate, GRADIENT_LIMIT)
            for p in (model.content, model.prosody, self.head)
        ]
        steady = [
            Learner(p.parameters(), rate, GRADIENT_LIMIT)
            for p in (model.timbre, model.decoder, model.vocoder)
        ]
        self.learners = quick + steady
        self._step = by_profile(self._learn, [model, self.teacher], device)

    def step(self, index: int) -> Terms:
        return self._step(index)

    def _learn(self, schedule: Schedule) -> Terms:
        batch, on_gpu = draw_batch(self.sampler, self.config.batch), self.device.type == "cuda"
        with torch.autocast(self.device.type, torch.bfloat16, on_gpu, cache_enabled=False):
            terms = self._terms(batch, schedule)
        torch.autograd.backward(torch.stack([WEIGHTS[name] * terms[name] for name in terms]).sum())
        for learner in self.learners:
            learner.update()
        return terms

    def _terms(self, batch: Batch, schedule: Schedule) -> Terms:
        model = self.model
        with torch.no_grad():
            spectra, (reference, _) = model.front(batch.source)[0], model.analyse(batch.reference)
            words = self.teacher(batch.clean / batch.gain).words
            mel, level = mel_of(batch.clean), level_of(batch.clean)
        content = blurred(model.content(model.front.fbank(disguise(power(spectra.kaldi))))[0])
        logits, frames = model.prosody(spectra.low_band, spectra.fbank)[0], mel.shape[1]
        # The decoder and the vocoder never train the encoders: that would reward leaking the voice.
        prosody = ProsodyLogits(*(part.detach() for part in logits)).decode()
        voice = model.decoder.condition(model.timbre_of(reference), batch.cleanness)
        made, _ = model.decoder(content.detach(), prosody, voice, schedule)
        made = made.narrow(1, FRAMES_PER_TOKEN * schedule.future, frames)
        spoken = Prosody(*(part[:, :frames] for part in prosody))
        wave, _ = model.vocoder(mel, spoken, torch.randn_like(batch.clean))
        speaking = (level[:, ::FRAMES_PER_TOKEN] - batch.gain.log()[..., None] / 2 + 0.9).clamp(
            0.2, 1
        )
        with torch.autocast(self.device.type, enabled=False):
            spectrum = self.spectrum(wave[:, ONSET_SAMPLES:], batch.clean[:, ONSET_SAMPLES:])
        return {
            "distillation": losses.distillation(
                self.head(content), losses.phonetic(words, words), speaking
            ),
            **_prosody_terms(ProsodyLogits(*(part[:, :frames] for part in logits)), batch.clean),
            "mel": (made - mel)[:, :-2].abs().mean(),
            "spectrum": spectrum,
        }


def _prosody_terms(logits: ProsodyLogits, clean: Tensor) -> Terms:
    hertz, voiced = pitch_labels(clean)
    centre = (hertz / LOWEST_PITCH_HZ).log2() * BINS_PER_OCTAVE
    wanted = (-(torch.arange(PITCH_BINS, device=clean.device) - centre).square() / 2).softmax(-1)
    surprise = -(wanted * logits.pitch.log_softmax(-1)).sum(-1, keepdim=True)
    return {
        "pitch": losses.weighted_mean(surprise, voiced.float()),
        "voicing": functional.binary_cross_entropy_with_logits(logits.voicing, voiced.float()),
        "level": functional.smooth_l1_loss(logits.level, level_of(clean), beta=0.05),
    }
