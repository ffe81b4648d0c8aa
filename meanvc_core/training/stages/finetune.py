"""Tunes the decoder to one person, from a few minutes of their speech."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from meanvc_core.nn.encoders import prosody_of
from meanvc_core.nn.model import SCHEDULES, VoiceConverter
from meanvc_core.nn.timbre import Timbre
from meanvc_core.presets import presets
from meanvc_core.runtime.bundle import WEIGHTS, Bundle
from meanvc_core.training.acceleration import profile_of_step
from meanvc_core.training.batch import draw_batch
from meanvc_core.training.config import CorpusShare, FinetuneConfig, TrainingError
from meanvc_core.training.examples import Examples, Supply, describe
from meanvc_core.training.flows.default import decode, vocode
from meanvc_core.training.losses import SpectrumLoss
from meanvc_core.training.objective import ONSET_SAMPLES
from meanvc_core.training.prepare import Skip, prepare_one
from meanvc_core.training.speaking import blurred
from meanvc_core.training.stage import Learner, Terms
from meanvc_core.training.stages.converter import ConverterStage


class Finetune(ConverterStage):
    """Their speech is mostly heard through a conversion to a preset, as it is other people's
    content that must come out in their voice.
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
        self.examples = Supply(self._hear, min(config.pool_batches, config.steps or sys.maxsize))
        self.learners = [Learner(self.model.decoder.parameters(), config.learning_rate)]

    def step(self, index: int) -> Terms:
        examples, schedule = self.examples(), SCHEDULES[profile_of_step(index)]
        examples = examples | {"content": blurred(examples["content"])}
        mel = decode(self.model, examples, schedule, torch.randn_like(examples["mel"]))
        error = (mel - examples["mel"])[:, :-2]
        wave = vocode(self.model, prosody_of(examples), mel)
        terms = {
            "mel": error.abs().mean(),
            "spectrum": self.spectrum(wave[:, ONSET_SAMPLES:], examples["wave"][:, ONSET_SAMPLES:]),
            # The mean of what might be said is duller than any of it, so variety is asked for too.
            "variety": (mel.std((0, 1)) / examples["mel"].std((0, 1))).log().abs().mean(),
        }
        self.learners[0].learn_from(torch.stack(list(terms.values())).sum())
        return terms

    def _hear(self) -> Examples:
        batch = draw_batch(self.sampler, self.config.batch)
        chosen = torch.randint(len(self._others.speaker), [len(batch.clean)])
        others = Timbre(*(part[chosen] for part in self._others))
        heard = describe(self.model, batch, self.config.batch.round_trips, others)
        return heard | {"wave": batch.clean}

    @torch.no_grad()
    def _preset_timbres(self) -> Timbre:
        model, timbres = self.model, []
        for preset in presets().values():
            heard, _ = model.analyse(torch.tensor(preset.reference(), device=self.device)[None])
            timbres.append(model.timbre_of(heard))
        return Timbre(*map(torch.cat, zip(*timbres, strict=True)))
