"""MeanVC's and MeanVC 2's way through their graphs: draft, decode, vocode.

The decoder's chunk need not be the encoder's, so frames wait between the graphs, in rings. Each
graph takes one chunk a run, since the decoder cannot start on a chunk before the last is done.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from meanvc_core.audio.references import excerpt
from meanvc_core.bases import MEL_BANDS
from meanvc_core.mel import SILENT_MEL, prompt_spectrogram
from meanvc_core.runtime.bundle import Flow, Profile, synthesis_graph
from meanvc_core.runtime.enrolment import Enrolling, Enrolment, Reference
from meanvc_core.runtime.graph import Graph
from meanvc_core.runtime.pipeline import Load, Slot, standard_noise
from meanvc_core.runtime.rings import VOICE, Indices
from meanvc_core.runtime.timbre import Timbre
from meanvc_core.units import HOP_SAMPLES, Samples

DRAFT = "draft"
PROMPT_FRAMES = 2000  # as in MeanVC's training


class MeanFlowPipeline:
    def __init__(
        self, load: Load, profiles: Sequence[Profile], slot_count: int, flow: Flow
    ) -> None:
        self._load, self._flow = load, flow
        self._analysis, self._decoder = load("analysis"), load("decoder")
        self._vocoders = {each.name: load(synthesis_graph(each.name)) for each in profiles}
        self.voices = self._analysis.tables(VOICE, slot_count)
        self._depth = flow.encoder_frames + flow.waiting_frames
        draft_width = self._decoder.input_shapes[DRAFT][-1]
        self._drafts = np.zeros((slot_count, self._depth, draft_width), np.float32)
        self._mels = np.zeros((slot_count, self._depth, MEL_BANDS), np.float32)
        self._heard = np.zeros(slot_count, np.int64)  # frames
        self._decoded = np.zeros(slot_count, np.int64)

    def start(self, slot: Slot, log_pitch: float) -> None:
        """These models learn nothing of a caller, and choose their own pitch."""

    set_pitch = start

    def restart(self, slot: Slot) -> None:
        for graph in (self._analysis, self._decoder, self._vocoders[slot.profile.name]):
            graph.forget(slot.index)
        self._heard[slot.index] = self._decoded[slot.index] = 0
        self._mels[slot.index] = SILENT_MEL

    def step(self, slots: Sequence[Slot], audio: Samples) -> Samples:
        chunks = np.hsplit(audio, audio.shape[1] // slots[0].profile.chunk_samples)
        return np.hstack([self._step_chunk(slots, np.ascontiguousarray(wave)) for wave in chunks])

    def enrol(self, reference: Reference, judge: bool, index: int) -> Enrolling:
        assert reference.embedding is not None
        (voice,), rows = self.enrolment_graphs, np.array([index])
        made = voice.run({"embedding": reference.embedding[None]}, rows, rows, 0)
        tensors = {name: batch[0] for name, batch in made.items()}
        if self._flow.generation == 1:
            assert reference.samples is not None
            yield
            tensors |= {VOICE + name: part for name, part in prompt(reference.samples).items()}
        return Enrolment(Timbre(0, tensors), speech_seconds=0)

    @cached_property
    def enrolment_graphs(self) -> tuple[Graph, ...]:
        return (self._load("voice"),)

    def _step_chunk(self, slots: Sequence[Slot], wave: Samples) -> Samples:
        rows, frames = np.array([slot.index for slot in slots]), self._flow.encoder_frames
        heard = self._heard[rows]
        noise = standard_noise(slots, (frames, MEL_BANDS))
        inputs = {"wave": wave, "noise": noise, "slots": rows, "position": heard} | self.voices
        drafted = self._analysis.run(inputs, rows, heard // frames, 1)
        self._drafts[self._span(rows, heard, frames)] = drafted[DRAFT]
        self._heard[rows] += frames
        self._decode(rows)
        mel = self._mels[self._span(rows, heard - self._flow.waiting_frames, frames)]
        vocoder = self._vocoders[slots[0].profile.name]
        return vocoder.run({"mel": mel}, rows, heard // frames, 1)["wave"]

    def _decode(self, rows: Indices) -> None:
        """Every chunk whose look-ahead has been heard."""
        chunk = self._flow.chunk_frames
        needed = chunk + self._flow.future_frames
        while len(rows := rows[self._decoded[rows] + needed <= self._heard[rows]]):
            decoded = self._decoded[rows]
            inputs = {DRAFT: self._drafts[self._span(rows, decoded, needed)], "position": decoded}
            made = self._decoder.run(inputs, rows, decoded // chunk, 1)
            self._mels[self._span(rows, decoded, chunk)] = made["mel"]
            self._decoded[rows] += chunk

    def _span(self, rows: Indices, first: Indices, frames: int) -> tuple[Indices, Indices]:
        return rows[:, None], (first[:, None] + np.arange(frames)) % self._depth


def prompt(samples: Samples) -> dict[str, Samples]:
    """What MRTE takes: the mel of 20 s of a reference, and a bias against its padding."""
    mel = prompt_spectrogram(excerpt(samples, (PROMPT_FRAMES - 1) * HOP_SAMPLES))
    bias = np.where(np.arange(PROMPT_FRAMES) < len(mel), 0, -np.inf).astype(np.float32)
    return {"prompt": np.pad(mel, ((0, PROMPT_FRAMES - len(mel)), (0, 0))), "bias": bias[None]}
