"""Tunes the decoder to one person, from a few minutes of their speech."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from meanvc_core.nn.decoder import CLEANNESS, Schedule
from meanvc_core.nn.encoders import prosody_of
from meanvc_core.nn.model import LAG_SAMPLES, SCHEDULES, VoiceConverter
from meanvc_core.nn.timbre import Timbre
from meanvc_core.presets import presets
from meanvc_core.runtime.bundle import WEIGHTS, Bundle
from meanvc_core.training.acceleration import profile_of_step
from meanvc_core.training.batch import draw_batch
from meanvc_core.training.chance import uniform
from meanvc_core.training.config import CorpusShare, FinetuneConfig, TrainingError
from meanvc_core.training.examples import Examples, Supply, describe
from meanvc_core.training.flows.default import decode, vocode
from meanvc_core.training.likeness import Likeness, Utterance
from meanvc_core.training.losses import PAUSE_WEIGHT, SpectrumLoss, cosine_distance, is_speaking
from meanvc_core.training.objective import ONSET_SAMPLES
from meanvc_core.training.prepare import Skip, prepare_one
from meanvc_core.training.speaking import at_pitch, blurred, usual_pitch
from meanvc_core.training.stage import Learner, Terms
from meanvc_core.training.stages.converter import ConverterStage
from meanvc_core.units import TOKEN_SAMPLES

LOSS_WEIGHTS = {"likeness": 25, "pronunciation": 6, "variety": 12, "words": 4}  # the others are 1
PITCH_RATIOS = 0.93, 1.07  # as one person's references differ


class Finetune(ConverterStage):
    """Their speech is mostly heard through a conversion to a preset, as it is other people's
    content that must come out in their voice.

    Rebuilding alone teaches a dull average, so the model's own encoders also listen to the result.
    """

    def __init__(self, config: FinetuneConfig, device: torch.device, skip: Skip) -> None:
        with TemporaryDirectory() as corpus:
            prepare_one(config.speech, Path(corpus), skip)
            shares = [CorpusShare(folder=Path(corpus))]
            super().__init__(config.model_copy(update={"corpora": shares}), device)
        if (bundle := Bundle.find(config.model)).manifest.flow:
            raise TrainingError("A published model is tuned with `meanvc train flow`.")
        self.config, self.model = config, VoiceConverter.load(bundle.folder / WEIGHTS).to(device)
        self.spectrum, self._others = SpectrumLoss().to(device), self._preset_timbres()
        self._speech, self._usual_hz = self._study()
        self.likeness = Likeness(self._speech.voice.shape[-1]).to(device)
        self.likeness.calibrate(self._speech.voice)
        self.examples = Supply(self._hear, min(config.pool_batches, config.steps or sys.maxsize))
        self.learners = [Learner(self.model.decoder.parameters(), config.learning_rate)]

    def step(self, index: int) -> Terms:
        schedule = SCHEDULES[profile_of_step(index)]
        fewer = {name: x[: len(x) // 2] for name, x in self.examples().items()}
        terms = self._rebuild(self.examples(), schedule) | self._listen(fewer, schedule)
        weighted = [LOSS_WEIGHTS.get(name, 1) * term for name, term in terms.items()]
        self.learners[0].learn_from(torch.stack(weighted).sum())
        return terms

    def _rebuild(self, examples: Examples, schedule: Schedule) -> Terms:
        mel, wave = self._say(examples, schedule)
        return {
            "mel": (mel - examples["mel"])[:, :-2].abs().mean(),
            "spectrum": self.spectrum(wave[:, ONSET_SAMPLES:], examples["wave"][:, ONSET_SAMPLES:]),
            "spread": (mel.std((0, 1)) / examples["mel"].std((0, 1))).log().abs().mean(),
        }

    def _listen(self, examples: Examples, schedule: Schedule) -> Terms:
        """To speech made as it is served: at about their usual pitch, and without their noise."""
        gain = examples["gain"]
        pitch_hz = self._usual_hz * uniform(gain, *PITCH_RATIOS)[..., None]
        prosody = at_pitch(prosody_of(examples), pitch_hz)
        served = {"prosody": torch.cat(prosody, -1), "cleanness": torch.full_like(gain, CLEANNESS)}
        _, wave = self._say(examples | served, schedule)
        fbank = self.model.front(wave[:, LAG_SAMPLES:] / gain)[0].fbank
        voice, words = self.model.timbre(fbank)[0], self.model.content(fbank)[0]
        said = slice(-LAG_SAMPLES // TOKEN_SAMPLES)
        content, speaking = examples["content"][:, said], is_speaking(prosody.level, gain)[:, said]
        all_they_said = Utterance(*(part.flatten(0, 1)[None] for part in self._speech))
        return {
            **self.likeness(Utterance(voice, content), all_they_said, speaking),
            "words": cosine_distance(words, content, speaking + PAUSE_WEIGHT),
        }

    def _say(self, examples: Examples, schedule: Schedule) -> tuple[Tensor, Tensor]:
        examples = examples | {"content": blurred(examples["content"])}
        mel = decode(self.model, examples, schedule, torch.randn_like(examples["mel"]))
        return mel, vocode(self.model, prosody_of(examples), mel)

    def _hear(self) -> Examples:
        batch = draw_batch(self.sampler, self.config.batch)
        chosen = torch.randint(len(self._others.speaker), [len(batch.clean)])
        others = Timbre(*(part[chosen] for part in self._others))
        heard = describe(self.model, batch, self.config.batch.round_trips, others)
        return heard | {"wave": batch.clean, "gain": batch.gain}

    @torch.no_grad()
    def _study(self) -> tuple[Utterance, Tensor]:
        """Their speech, with a row a clip, and its usual pitch."""
        *clips, _cut_short = self.sampler.clips()
        model = self.model
        heard = [model.analyse(torch.tensor(clip, device=self.device)[None])[0] for clip in clips]
        voice = torch.cat([model.timbre(each.fbank)[0] for each in heard])
        content = torch.cat([each.content for each in heard])
        pitches = torch.cat([usual_pitch(each.prosody) for each in heard])
        return Utterance(voice, content), pitches.median()

    @torch.no_grad()
    def _preset_timbres(self) -> Timbre:
        model, timbres = self.model, []
        for preset in presets().values():
            heard, _ = model.analyse(torch.tensor(preset.reference(), device=self.device)[None])
            timbres.append(model.timbre_of(heard))
        return Timbre(*map(torch.cat, zip(*timbres, strict=True)))
