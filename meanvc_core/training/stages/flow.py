"""Trains a decoder by mean flows, so that one step takes noise to a mel."""

from pathlib import Path

import torch
from torch import nn

from meanvc_core.nn.weights import fill, read_weights
from meanvc_core.training.batch import draw_batch
from meanvc_core.training.config import DecoderRunConfig, FlowConfig
from meanvc_core.training.examples import Examples, Supply
from meanvc_core.training.flows import open_flow
from meanvc_core.training.flows.base import Flow
from meanvc_core.training.mean_flow import Draw, mean_flow_loss, sample
from meanvc_core.training.sampler import Sampler
from meanvc_core.training.stage import Learner, Stage, Terms
from meanvc_core.units import Samples


class DecoderStage(Stage):
    """What the stages that train only a decoder share."""

    model: Flow

    def __init__(self, config: DecoderRunConfig, device: torch.device) -> None:
        self._run, self.sampler = config, Sampler(config.corpora).to(device)
        self.model = open_flow(config).to(device)
        if config.weights:
            refusal = f"{config.weights} is not a checkpoint of `flow` or `dapt` for this model."
            fill(self.model, read_weights(config.weights), refusal)
        torch.manual_seed(config.seed)  # so that decoders of any shape get the same pool
        self.examples = Supply(self._hear, config.pool_batches)
        self.learner = Learner(self.model.trained(), config.learning_rate)
        self.learners = [self.learner]

    def samples(self, model: nn.Module) -> dict[str, Samples]:
        assert isinstance(model, Flow)
        examples = self.examples()
        made = sample(model.field(examples), torch.randn_like(examples["mel"]))
        mels = {"vocoded": examples["mel"], "one step": made}
        return {name: model.speak(examples, mel)[0].cpu().numpy() for name, mel in mels.items()}

    def write_bundle(self, model: nn.Module, folder: Path) -> bool:
        assert isinstance(model, Flow)
        return model.write_bundle(self._run.name, self.sampler.clips(), folder)

    def _hear(self) -> Examples:
        batch = self._run.batch
        return self.model.hear(draw_batch(self.sampler, batch), batch.round_trips)


class MeanFlow(DecoderStage):
    def __init__(self, config: FlowConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.config = config

    def step(self, index: int) -> Terms:
        model, examples = self.model, self.examples()
        model.take_turn(index)
        draw = Draw.like(examples["mel"], self.config.instant_share)
        dropped = unconditional = None
        if model.guided and self.config.dropped_share:
            dropped = torch.rand_like(draw.t) < self.config.dropped_share
            with torch.no_grad():
                unconditional = model.field(examples, torch.ones_like(dropped))
        field = model.field(examples, dropped)
        loss, squared_error = mean_flow_loss(field, examples["mel"], draw, unconditional)
        self.learner.learn_from(loss)
        return {"flow": loss, "squared_error": squared_error}
