"""Writes a MeanVC or MeanVC 2 model as a bundle, with graphs that take one chunk a run."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir
import torch
from safetensors.torch import save
from torch import Tensor

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.calibration import GAINS, as_callers_send_it, observing
from meanvc_core.nn.meanflow.cascade import Cascade, ListeningState, Voice
from meanvc_core.nn.meanflow.fbank import LEAD_SAMPLES
from meanvc_core.nn.meanflow.flow import Moment
from meanvc_core.nn.meanflow.vocos import OVERLAP_LAG_SAMPLES, VocosState
from meanvc_core.nn.tracing import BATCH, Stage, Tensors, trace
from meanvc_core.runtime import bundle
from meanvc_core.runtime.mean_flow import DRAFT
from meanvc_core.runtime.rings import CARRIED, VOICE
from meanvc_core.units import HOP_SAMPLES, Samples

INT8_LAYERS = re.compile(
    r"encoder\.subsampler\.(second|out)"
    r"|(encoder|decoder|vocoder)\..*\.(up|down|query|key_value|position|qkv|out)"
)
CALIBRATION_FRAMES = 480  # of each piece: whole chunks of every published model
MOST_CALIBRATION_PIECES = 60


def profiles(flow: bundle.Flow, vocoder_futures: Mapping[str, int]) -> tuple[bundle.Profile, ...]:
    """One for each right context of the vocoder, in frames."""
    chunk = flow.encoder_frames * HOP_SAMPLES
    return tuple(
        bundle.Profile(name=name, chunk_samples=chunk, lag_samples=_lag(flow, future))
        for name, future in vocoder_futures.items()
    )


def vocoder_future(flow: bundle.Flow, profile: bundle.Profile) -> int:
    return (profile.lag_samples - _lag(flow, 0)) // HOP_SAMPLES


def _lag(flow: bundle.Flow, future: int) -> int:
    return LEAD_SAMPLES + (flow.waiting_frames + future) * HOP_SAMPLES + OVERLAP_LAG_SAMPLES


@torch.no_grad()
def write_graphs(
    model: Cascade, voice: Voice, vocoder_futures: Mapping[str, int], folder: Path
) -> None:
    """And the weights. `voice` is any voice, for its shapes."""
    (folder / bundle.WEIGHTS).write_bytes(save(model.state_dict()))
    for name, stage, example in _stages(model, voice, vocoder_futures):
        ir.save(trace(model, stage, example, lengths={}), folder / f"{name}.onnx")


@torch.no_grad()
def input_ranges(model: Cascade, speech: Sequence[Samples], voice: Voice) -> Tensors:
    """What the decoder is fed depends on the voice, which can be any. So it scales row by row."""
    frames, generator = model.flow.encoder_frames, torch.Generator().manual_seed(0)
    encoder, first_offset = model.encoder, model.encoder.first_offset
    with observing(model, INT8_LAYERS) as ranges:
        for index, wave in enumerate(as_callers_send_it(_pieces(speech))):
            encoder.first_offset = encoder.last_offset if index % 2 else first_offset
            noise = torch.randn(1, CALIBRATION_FRAMES, MEL_BANDS, generator=generator)
            chunks = torch.split(wave, frames * HOP_SAMPLES, 1), torch.split(noise, frames, 1)
            for _ in model.stream(zip(*chunks, strict=False), voice, vocoder_future=0):
                pass
    encoder.first_offset = first_offset
    for name, seen in ranges.items():
        if name.startswith("decoder.") or name.endswith(".position.weight"):
            bound = math.inf if name.startswith("decoder.") else 1  # positions are sines
            ranges[name] = torch.tensor([[-bound], [bound]]) + torch.zeros_like(seen[:2])
        elif name.startswith("vocoder."):  # it does well enough uncentred
            ranges[name] = seen[:2]
    return ranges


def _pieces(speech: Sequence[Samples]) -> list[Samples]:
    """Spread over all of the speech, and enough for each gain to be heard."""
    size = CALIBRATION_FRAMES * HOP_SAMPLES
    pieces = [clip[at : at + size] for clip in speech for at in range(0, len(clip), size)]
    count = min(max(len(pieces), len(GAINS)), MOST_CALIBRATION_PIECES)
    return [pieces[index * len(pieces) // count] for index in range(count)]


def _stages(
    model: Cascade, voice: Voice, vocoder_futures: Mapping[str, int]
) -> Iterator[tuple[str, Stage, Tensors]]:
    flow, moments = model.flow, model.decoder.moments(model.flow.steps)
    frames, position = flow.encoder_frames, torch.zeros(BATCH, dtype=torch.int64)
    embeddings = torch.randn(BATCH, model.decoder.embed_speaker.in_features)
    yield "voice", partial(_voice, model), {"embedding": embeddings}
    heard = {
        "wave": torch.randn(BATCH, frames * HOP_SAMPLES),
        "noise": torch.randn(BATCH, frames, MEL_BANDS),
        "position": position,
    } | {VOICE + name: torch.cat([part] * BATCH) for name, part in voice.items()}
    yield "analysis", partial(_analysis, model, moments[0]), heard
    rows = flow.chunk_frames + flow.future_frames
    drafted = {
        DRAFT: torch.randn(BATCH, rows, sum(model.decoder.draft_widths)),
        "position": position,
    } | _numbered(CARRIED, model.decoder.no_past(BATCH))
    yield "decoder", partial(_decoder, model, moments), drafted
    for profile, future in vocoder_futures.items():
        example = {"mel": torch.randn(BATCH, frames, MEL_BANDS)}
        yield bundle.synthesis_graph(profile), partial(_vocoder, model, future), example


def _voice(model: Cascade, inputs: Tensors) -> Tensors:
    voice = model.voice(inputs["embedding"])
    return {"speaker": inputs["embedding"].clone()} | {VOICE + k: x for k, x in voice.items()}


def _analysis(model: Cascade, first: Moment, inputs: Tensors) -> Tensors:
    voice = {name.removeprefix(VOICE): x for name, x in inputs.items() if name.startswith(VOICE)}
    wave, noise, position = inputs["wave"], inputs["noise"], inputs["position"]
    return {DRAFT: model.listen(wave, noise, voice, first, position, ListeningState())[0]}


def _decoder(model: Cascade, moments: Sequence[Moment], inputs: Tensors) -> Tensors:
    past = [x for name, x in inputs.items() if name.startswith(CARRIED)]
    mel, carried = model.decode(inputs[DRAFT], moments, inputs["position"], past)
    return {"mel": mel.clone()} | _numbered(f"next.{CARRIED}", carried)


def _vocoder(model: Cascade, future: int, inputs: Tensors) -> Tensors:
    frames = model.flow.encoder_frames
    return {"wave": model.vocoder(inputs["mel"], frames, future, VocosState())[0]}


def _numbered(prefix: str, tensors: Sequence[Tensor]) -> Tensors:
    return {f"{prefix}{index}": tensor for index, tensor in enumerate(tensors)}
