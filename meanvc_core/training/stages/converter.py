"""What the stages that train a whole model of the default architecture share."""

from pathlib import Path

import torch
from torch import nn

from meanvc_core.nn.export import export_bundle
from meanvc_core.nn.model import SCHEDULES, VoiceConverter
from meanvc_core.training.batch import draw_batch
from meanvc_core.training.config import RunConfig
from meanvc_core.training.sampler import Sampler
from meanvc_core.training.speaking import speak
from meanvc_core.training.stage import Stage
from meanvc_core.units import Samples


class ConverterStage(Stage):
    model: VoiceConverter

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self._run, self.device = config, device
        self.sampler = Sampler(config.corpora).to(device)

    def samples(self, model: nn.Module) -> dict[str, Samples]:
        assert isinstance(model, VoiceConverter)
        config = self._run.batch.model_copy(update={"size": 2, "invented_voices": 0})
        batch = draw_batch(self.sampler, config)
        spoken = speak(model, batch, SCHEDULES["fast"], config)
        waves = {
            "source": batch.clean[1],
            "reference": batch.clean_reference[0],
            "converted": spoken.converted[1],
            "rebuilt": spoken.rebuilt[1],
        }
        return {name: wave.cpu().numpy() for name, wave in waves.items()}

    def write_bundle(self, model: nn.Module, folder: Path) -> bool:
        assert isinstance(model, VoiceConverter)
        export_bundle(model, self._run.name, self.sampler.clips(), folder)
        return True
