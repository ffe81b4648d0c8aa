"""Each decoder as a mean flow: what it is shown, its velocity, and how its mel is heard."""

from meanvc_core.nn.meanflow.cascade import Cascade
from meanvc_core.nn.model import VoiceConverter
from meanvc_core.runtime.bundle import WEIGHTS, Bundle
from meanvc_core.training.config import DecoderRunConfig, TrainingError
from meanvc_core.training.flows.base import Flow
from meanvc_core.training.flows.default import DefaultFlow
from meanvc_core.training.flows.papers import PublishedFlow, StudyFlow


def open_flow(config: DecoderRunConfig) -> Flow:
    bundle = Bundle.find(config.model)
    flow: Flow
    if bundle.manifest.flow:
        if config.new_decoder:
            raise TrainingError("new_decoder needs a model of the default architecture under it.")
        flow = PublishedFlow(Cascade.load(bundle), bundle)
    elif config.new_decoder:
        flow = StudyFlow(VoiceConverter.load(bundle.folder / WEIGHTS), config.new_decoder)
    else:
        flow = DefaultFlow(VoiceConverter.load(bundle.folder / WEIGHTS))
    return flow
