"""Converts many streams at once, a batched step at a time, on one core."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from meanvc_core.runtime.bundle import Profile
from meanvc_core.runtime.enrolment import Enrolling, Reference
from meanvc_core.runtime.graph import Graph
from meanvc_core.runtime.mean_flow import MeanFlowPipeline
from meanvc_core.runtime.pipeline import Pipeline, Slot
from meanvc_core.runtime.pitch import SEMITONE
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.session import open_session
from meanvc_core.runtime.source_filter import SourceFilterPipeline
from meanvc_core.runtime.timbre import Timbre
from meanvc_core.units import Samples


class Engine:
    """A stream's output depends on its own audio, voice and seed, and on nothing else: not on
    its neighbours, nor on how many chunks each step holds. One thread may use an engine.
    """

    def __init__(self, model: Model, slot_count: int, profiles: Sequence[Profile] = ()) -> None:
        """Load every profile of the model, or only those in `profiles`."""
        folder, flow = model.prepare(), model.manifest.flow

        def load(name: str, keep_memory: bool = True) -> Graph:
            return Graph(open_session(folder / f"{name}.onnx", keep_memory), slot_count)

        self.gains_from_long_steps = flow is None
        self._profiles = profiles or model.manifest.profiles
        self._pipeline: Pipeline = (
            MeanFlowPipeline(load, self._profiles, slot_count, flow)
            if flow
            else SourceFilterPipeline(load, self._profiles, slot_count)
        )
        # Lowest first, so that the tables' untouched pages stay out of memory.
        self._free = list(range(slot_count))

    def open(
        self, timbre: Timbre, profile: Profile, semitones: float = 0, seed: int | None = None
    ) -> Slot:
        slot = Slot(heapq.heappop(self._free), profile, np.random.default_rng(seed))
        self._pipeline.start(slot, timbre.log_pitch + semitones * SEMITONE)
        self.restart(slot)
        self.set_voice(slot, timbre, semitones)
        return slot

    def set_voice(self, slot: Slot, timbre: Timbre, semitones: float) -> None:
        """No click follows: pitch glides, and the vocoder's frames overlap."""
        self._pipeline.set_pitch(slot, timbre.log_pitch + semitones * SEMITONE)
        for name, table in self._pipeline.voices.items():
            table[slot.index] = timbre.tensors[name]

    def restart(self, slot: Slot) -> None:
        """Forget the audio so far, but not what it taught about the speaker and their line."""
        self._pipeline.restart(slot)

    def close(self, slot: Slot) -> None:
        for table in self._pipeline.voices.values():
            table[slot.index] = 0  # the voice may have been deleted
        heapq.heappush(self._free, slot.index)

    def step(self, slots: Sequence[Slot], audio: Samples) -> Samples:
        """Convert [streams, whole chunks] of samples. The streams share a profile."""
        converted = self._pipeline.step(slots, audio)
        for slot, row, peak in zip(slots, converted, abs(converted).max(1).tolist(), strict=True):
            slot.limiter.limit(row, peak)
        return converted

    def enrol(self, reference: Reference, judge: bool = True) -> Enrolling:
        """Learn a voice, pausing often so that the caller can run live steps between."""
        index = heapq.heappop(self._free)
        try:
            return (yield from self._pipeline.enrol(reference, judge, index))
        finally:
            heapq.heappush(self._free, index)

    def warm_up(self) -> None:
        """Load and run now what the first callers would otherwise wait for."""
        for profile in self._profiles:
            slot = self.open(self.blank_timbre(), profile)
            self.step([slot], np.zeros((1, profile.chunk_samples), np.float32))
            self.close(slot)
        self._pipeline.enrolment_graphs  # noqa: B018

    def blank_timbre(self) -> Timbre:
        """No voice at all, at the cost of any other."""
        tensors = {name: np.ones_like(table[0]) for name, table in self._pipeline.voices.items()}
        return Timbre(math.log(160), tensors)
