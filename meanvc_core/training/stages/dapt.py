"""MeanVC's diffusion adversarial post-training (DAPT), against over-smoothing in one step."""

import copy

import torch

from meanvc_core.training.config import DaptConfig
from meanvc_core.training.discriminator import Discriminator
from meanvc_core.training.losses import least_squares
from meanvc_core.training.mean_flow import Draw, adaptive_loss, sample
from meanvc_core.training.stage import Learner, Terms
from meanvc_core.training.stages.flow import DecoderStage

NUDGE, STEADINESS_WEIGHT = 0.01, 100  # R1 regularisation, approximated by a small step
ANCHOR_WEIGHT, ANCHOR_STEPS = 0.05, 1000


class Dapt(DecoderStage):
    def __init__(self, config: DaptConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.config, self.discriminator = config, Discriminator(self.model).to(device)
        self.anchor = copy.deepcopy(self.model).requires_grad_(False)
        self.critic = Learner(self.discriminator.trained(), config.learning_rate, warms_up=False)
        self.learners, self.also_kept = [self.learner, self.critic], {"anchor": self.anchor}

    def step(self, index: int) -> Terms:
        examples, judge = self.examples(), self.discriminator
        self.model.take_turn(index)
        self.anchor.take_turn(index)
        real, noise = examples["mel"], torch.randn_like(examples["mel"])
        made = sample(self.model.field(examples), noise)

        draw = Draw.like(real, instant_share=0)
        nudged = real + NUDGE * torch.randn_like(real)
        of_real, of_nudged, of_made = (
            judge(examples, x, draw) for x in (real, nudged, made.detach())
        )
        critic = least_squares(of_real, 1) + least_squares(of_made, 0)
        self.critic.learn_from(critic + STEADINESS_WEIGHT * (of_real - of_nudged).square().mean())

        with torch.no_grad():
            anchored = sample(self.anchor.field(examples), noise)
        error, _ = adaptive_loss(made - real)
        realism = least_squares(judge(examples, made, Draw.like(real, instant_share=0)), 1)
        drift = (made - anchored).square().mean()
        self.learner.learn_from(error + self.config.realism * realism + ANCHOR_WEIGHT * drift)
        for mean, newest in zip(self.anchor.trained(), self.model.trained(), strict=True):
            mean.lerp_(newest.detach(), 1 / ANCHOR_STEPS)
        return {"error": error, "realism": realism, "drift": drift, "critic": critic}
