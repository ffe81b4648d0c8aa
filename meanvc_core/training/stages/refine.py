"""Trains a whole model further against critics and a listener, for likeness and clear words."""

import torch

from meanvc_core.nn.calibration import calibrate_corrector
from meanvc_core.nn.decoder import Schedule
from meanvc_core.nn.model import VoiceConverter
from meanvc_core.nn.weights import fill, read_weights
from meanvc_core.training.acceleration import by_profile
from meanvc_core.training.batch import draw_batch
from meanvc_core.training.config import RefineConfig
from meanvc_core.training.objective import Objective
from meanvc_core.training.speaking import speak
from meanvc_core.training.stage import Learner, Terms, learn_against
from meanvc_core.training.stages.converter import ConverterStage
from meanvc_core.training.teacher import Teacher

CALIBRATION_BATCHES = 4
GRADIENT_LIMIT = 60.0
HEAD_RATE, CRITIC_RATE = 4.0, 1.3  # times the model's


class Refine(ConverterStage):
    def __init__(self, config: RefineConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.config, self.model = config, VoiceConverter.load(config.weights).to(device)
        self.objective = Objective(Teacher.load(config.teacher)).to(device)
        model, coaches, rate = self.model, self.objective.coaches, config.learning_rate
        if config.coaches:
            refusal = f"{config.coaches} does not hold the coaches of a run with this teacher."
            fill(coaches, read_weights(config.coaches), refusal)
        calibrate_corrector(model, self.sampler.clips())
        examples = (draw_batch(self.sampler, config.batch) for _ in range(CALIBRATION_BATCHES))
        voices = torch.cat([self.objective.reference_voice(batch) for batch in examples])
        self.objective.likeness.calibrate(voices)
        # Prosody stays as it is. Coaches may be new, so they learn at once while the model waits.
        trained = (model.content, model.timbre, model.decoder, model.vocoder)
        self.students = [
            *(Learner(part.parameters(), rate, GRADIENT_LIMIT) for part in trained),
            Learner(coaches.word_head.parameters(), HEAD_RATE * rate, GRADIENT_LIMIT, False),
        ]
        self.critics = Learner(
            coaches.critic_parameters(), CRITIC_RATE * rate, GRADIENT_LIMIT, False
        )
        self.learners, self.also_kept = [*self.students, self.critics], {"coaches": coaches}
        self._step = by_profile(self._learn, [*trained, self.objective.teacher], device)

    def step(self, index: int) -> Terms:
        return self._step(index)

    def _learn(self, schedule: Schedule) -> Terms:
        batch = draw_batch(self.sampler, self.config.batch)
        halved = self.config.bfloat16 or self.device.type == "cuda"
        with torch.autocast(self.device.type, torch.bfloat16, halved, cache_enabled=False):
            spoken = speak(self.model, batch, schedule, self.config.batch)
            terms, critic_terms = self.objective(batch, spoken)
        loss = torch.stack([weight * terms[name] for name, weight in self.config.losses]).sum()
        critics_loss = torch.stack(list(critic_terms.values())).sum()
        learn_against(self.students, loss, self.critics, critics_loss)
        return {**terms, **critic_terms}
