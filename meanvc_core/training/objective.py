"""Every loss of the refining stage, and the networks that are trained only to compute them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from meanvc_core.audio.references import SPEECH_RMS
from meanvc_core.nn.encoders import CONTENT_WIDTH
from meanvc_core.nn.frontend import FrontEnd
from meanvc_core.training import losses
from meanvc_core.training.batch import Batch
from meanvc_core.training.critics import VoiceCritic, wave_critics
from meanvc_core.training.likeness import Likeness, Utterance
from meanvc_core.training.losses import least_squares
from meanvc_core.training.speaking import Spoken, blurred, partner
from meanvc_core.training.spectra import mel_of
from meanvc_core.training.stage import Terms
from meanvc_core.training.teacher import Teacher
from meanvc_core.units import SAMPLE_RATE, TOKEN_SAMPLES

ONSET_SAMPLES = 2 * TOKEN_SAMPLES  # the output's start, which precedes what the model has heard


class Waves(NamedTuple):
    """At the corpus's level, so that no loss depends on how loud an example is."""

    real: Tensor
    rebuilt: Tensor
    converted: Tensor


def word_head(teacher: Teacher) -> nn.Module:
    """From the content encoder's few values to the teacher's many."""
    outputs = losses.FORETOLD_TOKENS * teacher.width
    return nn.Sequential(nn.Linear(CONTENT_WIDTH, 768), nn.GELU(), nn.Linear(768, outputs))


class Coaches(nn.Module):
    """Trained beside the model and never served. A later run may go on from them."""

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.wave_critics = wave_critics()
        self.voice_critic = VoiceCritic(teacher.voice_width)
        self.word_head = word_head(teacher)

    def critic_parameters(self) -> list[nn.Parameter]:
        return [*self.wave_critics.parameters(), *self.voice_critic.parameters()]


class Objective(nn.Module):
    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.teacher = teacher
        self.coaches = Coaches(teacher)
        self.likeness = Likeness(teacher.voice_width)
        self.front = FrontEnd()
        self.spectrum = losses.SpectrumLoss()

    def forward(self, batch: Batch, spoken: Spoken) -> tuple[Terms, Terms]:
        """The model's terms, named as in `LossWeights`, and the critics' own."""
        gain = batch.gain * _excess_level(batch.clean / batch.gain)
        waves = Waves(batch.clean / gain, spoken.rebuilt / gain, spoken.converted / gain)
        speaking = losses.is_speaking(spoken.level, batch.gain)
        reference_voice = self.reference_voice(batch)
        wave_terms, wave_critics_loss = self._judge_waves(waves)
        voice_realism, voice_critic_loss = self._judge_voices(waves, reference_voice)
        terms = {
            **self._reconstruction(batch, spoken),
            **self._listen(waves, spoken, reference_voice, speaking),
            **wave_terms,
            "voice_realism": voice_realism,
            "loudness": losses.loudness(spoken.converted, spoken.level),
        }
        return terms, {"wave_critics": wave_critics_loss, "voice_critic": voice_critic_loss}

    def reference_voice(self, batch: Batch) -> Tensor:
        return self.teacher.voice(batch.clean_reference / _excess_level(batch.clean_reference))

    def _reconstruction(self, batch: Batch, spoken: Spoken) -> Terms:
        made, real = spoken.rebuilt[:, ONSET_SAMPLES:], batch.clean[:, ONSET_SAMPLES:]
        with torch.autocast(made.device.type, enabled=False):
            # The last two frames' windows run past the end of the wave.
            mel_error = (spoken.rebuilt_mel - mel_of(batch.clean))[:, :-2]
            surprise = (spoken.expected_mel - mel_of(batch.clean_reference))[:, :-2]
            return {
                "spectrum": self.spectrum(made, real),
                "mel": mel_error.abs().mean(),
                "expectation": surprise.square().mean(),
            }

    def _listen(self, waves: Waves, spoken: Spoken, voice: Tensor, speaking: Tensor) -> Terms:
        """What the teacher hears: the source's words, in the voice of the reference."""
        real_words = self.teacher(waves.real).words
        heard, said = self.teacher(waves.converted), losses.phonetic(real_words, real_words)
        made = Utterance(heard.voice, spoken.content.detach())
        target = Utterance(partner(voice), partner(spoken.reference_content))
        views = spoken.content, spoken.content_of_converted
        predicted = self.coaches.word_head(blurred(views[0]))
        weights = speaking + losses.PAUSE_WEIGHT
        return {
            **self.likeness(made, target, speaking * partner(spoken.has_voice)),
            "words": losses.cosine_distance(
                losses.phonetic(heard.words, real_words), said, weights
            ),
            "distillation": losses.distillation(predicted, said, weights),
            "invariance": losses.cosine_distance(*views, speaking),
        }

    def _judge_waves(self, waves: Waves) -> tuple[Terms, Tensor]:
        """One pass serves the model and the critics: each takes only its own gradient from it."""
        # These critics cost most of a step, so they hear one second of half the examples.
        excerpts = torch.cat([wave[::2, -SAMPLE_RATE:] for wave in waves])
        count = len(excerpts) // len(waves)
        realism = texture = critics_loss = excerpts.new_zeros(())
        for critic in self.coaches.wave_critics:
            score, features = critic(excerpts)
            real, made = score[:count], score[count:]
            realism = realism + least_squares(made, 1)
            critics_loss = critics_loss + least_squares(real, 1) + least_squares(made, 0)
            for real, rebuilt, _ in (feature.split(count) for feature in features):
                texture = texture + (rebuilt - real.detach()).abs().mean(dtype=torch.float32)
        return {"realism": realism, "texture": texture}, critics_loss

    def _judge_voices(self, waves: Waves, reference_voice: Tensor) -> tuple[Tensor, Tensor]:
        """Real speech of the wrong person counts as made, so the critic must attend to voices."""
        own = reference_voice.mean(1)
        own = (own - own.mean(0)) / (own.std(0) + 1e-3)
        real, converted = (self.front(wave)[0].fbank for wave in (waves.real, waves.converted))
        fbanks, voices = [real, real, converted], [own, partner(own), partner(own)]
        scores = self.coaches.voice_critic(torch.cat(fbanks), torch.cat(voices))
        right, wrong, made = scores.chunk(3)
        doubt = least_squares(wrong, 0) + least_squares(made, 0)
        return least_squares(made, 1), least_squares(right, 1) + doubt / 2


def _excess_level(wave: Tensor) -> Tensor:
    """[B, 1]: RMS over the corpus's. A mostly silent excerpt is not taken for a quiet one."""
    return (wave.std(1, keepdim=True) / SPEECH_RMS).clamp(min=0.4)
