"""An import's checks of itself, on the user's own files and processor."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meanvc_core.bases import KALDI_WINDOW, MEL_BANDS
from meanvc_core.errors import CheckpointError
from meanvc_core.mel import RANGE_DB, mel_spectrogram
from meanvc_core.nn.attention import HEAD_WIDTH
from meanvc_core.nn.meanflow.cascade import Cascade, Voice
from meanvc_core.nn.meanflow.conformer import BNF_WIDTH, CACHED_CHUNKS, TAPS
from meanvc_core.nn.meanflow.fbank import SPAN_FRAMES, SPAN_STRIDE
from meanvc_core.runtime.bundle import synthesis_graph
from meanvc_core.runtime.graph import Graph
from meanvc_core.runtime.mean_flow import DRAFT, MeanFlowPipeline
from meanvc_core.runtime.pipeline import Slot, standard_noise
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.rings import VOICE, Indices
from meanvc_core.runtime.session import open_session
from meanvc_core.units import HOP_SAMPLES, Samples

SAME_DB = 50  # rounding leaves two runs of the same arithmetic at least this close
INT8_FEATURES_DB, INT8_SPECTRUM_DB = 20, 1


class Finding(NamedTuple):
    part: str
    passed: bool
    figure: str


@torch.no_grad()
def check_encoder(model: Cascade, original: Any, speech: Samples) -> Finding:
    """Call by call, as its authors drive it."""
    encoder, generation = model.encoder, model.flow.generation
    fbank = model.fbank.of_frames(torch.tensor(speech).unfold(0, KALDI_WINDOW, HOP_SAMPLES))[None]
    stride, limit = model.flow.encoder_frames, CACHED_CHUNKS * encoder.chunk
    layers, calls = len(encoder.layers), fbank.unfold(1, stride + SPAN_FRAMES - SPAN_STRIDE, stride)
    heads = BNF_WIDTH // HEAD_WIDTH
    caches = [
        torch.zeros(layers, heads, limit, 2 * HEAD_WIDTH),
        torch.zeros(layers, 1, BNF_WIDTH, TAPS - 1),
    ]
    if generation == 1:
        caches = [torch.zeros(0, 0, 0, 0)] * 2
    theirs = []
    for index, window in enumerate(calls.mT.unbind(1)):
        numbers = encoder.first_offset + index * encoder.chunk, limit
        if generation == 1:
            features, *caches = original.forward_encoder_chunk(window, *numbers, *caches)
        else:
            features, *caches = original(window, *map(torch.tensor, numbers), *caches)
        theirs.append(features)
    spans = fbank.unfold(1, SPAN_FRAMES, SPAN_STRIDE).mT[:, : len(theirs) * encoder.chunk]
    return _same("encoder", torch.cat(theirs, 1), encoder(spans, torch.tensor([0]))[0])


@torch.no_grad()
def check_vocoder(model: Cascade, original: Any, speech: Samples) -> Finding:
    mel = torch.tensor(mel_spectrogram(speech))[None]
    return _same("vocoder", original.decode((mel.mT + 1) / 2), model.vocoder.decode(mel))


@torch.no_grad()
def check_graphs(
    model: Cascade, exact: Model, voice: Voice, future: int, speech: Samples
) -> tuple[Finding, list[Finding]]:
    """The fp32 graphs beside PyTorch, and each int8 graph beside its fp32 twin."""
    profile, twins = exact.manifest.profile(), {}

    def load(name: str, keep_memory: bool = True) -> Graph:
        models = exact, Model(exact.bundle, "int8", exact.cache)
        twins[name] = _Twins(
            *(Graph(open_session(m.prepare() / f"{name}.onnx"), 1) for m in models)
        )
        return cast(Graph, twins[name])

    pipeline = MeanFlowPipeline(load, [profile], 1, model.flow)
    slot, same_slot = (Slot(0, profile, np.random.default_rng(0)) for _ in range(2))
    pipeline.restart(slot)
    pipeline.voices.update({VOICE + name: part.numpy() for name, part in voice.items()})
    chunks = speech[: profile.whole_chunks(len(speech))].reshape(-1, 1, profile.chunk_samples)
    streamed = pipeline.step([slot], chunks.reshape(1, -1))
    noise = standard_noise([same_slot], (len(chunks), 1, model.flow.encoder_frames, MEL_BANDS))[0]
    pairs = zip(torch.tensor(chunks), torch.tensor(noise), strict=True)
    expected = torch.cat(list(model.stream(pairs, voice, future)), 1)

    condition = slice(MEL_BANDS, sum(model.decoder.draft_widths[:2]))
    features = {
        "encoder": twins["analysis"].results(DRAFT)[..., condition],
        "decoder": twins["decoder"].results("mel"),
    }
    findings = [_close_in_int8(part, *pair) for part, pair in features.items()]
    # A vocoder's phases are free, so it is judged by its spectrum.
    first, second = map(mel_spectrogram, twins[synthesis_graph(profile.name)].results("wave"))
    off = float(np.abs(first - second).mean()) * RANGE_DB / 2
    findings.append(Finding("vocoder", off <= INT8_SPECTRUM_DB, f"spectrum within {off:.2f} dB"))
    return _same("streaming graphs", expected, torch.tensor(streamed)), findings


class _Twins:
    """Stands for an fp32 graph, and gives its int8 twin the same inputs."""

    def __init__(self, exact: Graph, int8: Graph) -> None:
        self._graphs, self._runs = (exact, int8), list[list[dict[str, Samples]]]()
        self.input_shapes, self.tables, self.forget = exact.input_shapes, exact.tables, exact.forget

    def run(
        self, inputs: Mapping[str, NDArray[Any]], slots: Indices, positions: Indices, tokens: int
    ) -> dict[str, Samples]:
        self._runs.append([graph.run(inputs, slots, positions, tokens) for graph in self._graphs])
        return self._runs[-1][0]

    def results(self, name: str) -> Samples:
        """[2, time, ...], once the stream has settled: its start varies more, and would flatter."""
        settled = self._runs[len(self._runs) // 4 :]
        return np.concatenate([[result[name][0] for result in run] for run in settled], 1)


def _same(part: str, theirs: Tensor, ours: Tensor) -> Finding:
    close = _decibels(theirs.numpy(), (ours - theirs).numpy()) if ours.shape == theirs.shape else 0
    if not close >= SAME_DB:
        raise CheckpointError(
            f"The {part} does not match what it was made from: the error is {close:.0f} dB down, "
            f"and must be {SAME_DB}. Check that the files belong to this model."
        )
    return Finding(part, True, f"error {close:.0f} dB down")


def _close_in_int8(part: str, exact: Samples, int8: Samples) -> Finding:
    close = _decibels(exact - exact.mean(0), int8 - exact)  # against what changes over time
    return Finding(part, close >= INT8_FEATURES_DB, f"error {close:.1f} dB down")


def _decibels(signal: Samples, error: Samples) -> float:
    return float(
        10 * np.log10((np.square(signal).mean() + 1e-20) / (np.square(error).mean() + 1e-20))
    )
