"""The baseline: the same layers in eager fp32 PyTorch, one stream at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.meanflow.cascade import Cascade
from meanvc_core.nn.meanflow.export import vocoder_future
from meanvc_core.nn.model import SCHEDULES, AnalysisState, SynthesisState, VoiceConverter
from meanvc_core.presets import presets
from meanvc_core.runtime.bundle import WEIGHTS, Bundle, Profile
from meanvc_core.units import EMBEDDING_WIDTH
from meanvc_service.bench.steps import Step, chunks_of_speech


def eager_step(bundle: Bundle, profile: Profile) -> Step:
    """The networks alone: it is spared the pitch mapping, hum gate and limiter."""
    torch.set_num_threads(1)
    waves = map(torch.from_numpy, chunks_of_speech(profile, 1))
    outputs = (_mean_flow if bundle.manifest.flow else _source_filter)(bundle, profile, waves)
    return torch.inference_mode()(lambda: next(outputs))


def _source_filter(bundle: Bundle, profile: Profile, waves: Iterator[Tensor]) -> Iterator[Tensor]:
    model, schedule = VoiceConverter.load(bundle.folder / WEIGHTS), SCHEDULES[profile.name]
    voice, analysis, synthesis = model.enrol(next(waves)), AnalysisState(), SynthesisState()
    for wave in waves:
        heard, analysis = model.analyse(wave, analysis)
        inputs = heard.content, heard.prosody, torch.randn_like(wave), voice
        converted, synthesis = model.synthesise(*inputs, schedule, synthesis)
        yield converted


def _mean_flow(bundle: Bundle, profile: Profile, waves: Iterator[Tensor]) -> Iterator[Tensor]:
    model = Cascade.load(bundle)
    voice = model.voice_of(presets()["lark"].reference(), np.ones(EMBEDDING_WIDTH, np.float32))
    chunks = ((wave, torch.randn(1, model.flow.encoder_frames, MEL_BANDS)) for wave in waves)
    yield from model.stream(chunks, voice, vocoder_future(model.flow, profile))
