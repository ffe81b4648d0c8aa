"""The default architecture's way through its graphs: analyse, move the pitch, synthesise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from meanvc_core.runtime.bundle import Profile, synthesis_graph
from meanvc_core.runtime.enrolment import Enrolling, Graphs, Reference, enrol
from meanvc_core.runtime.hum import SILENT_LEVEL, HumGate, OffsetTracker, without_offsets
from meanvc_core.runtime.pipeline import Load, Slot, standard_noise
from meanvc_core.runtime.pitch import PitchMapper
from meanvc_core.runtime.rings import VOICE
from meanvc_core.units import FRAMES_PER_TOKEN, TOKEN_SAMPLES, Samples


@dataclass
class _Caller:
    """What a stream has taught about its speaker and their line."""

    pitch: PitchMapper
    offset: OffsetTracker = field(default_factory=OffsetTracker)
    hum: HumGate = field(default_factory=HumGate)


class SourceFilterPipeline:
    def __init__(self, load: Load, profiles: Sequence[Profile], slot_count: int) -> None:
        self._load, self._analysis = load, load("analysis")
        self._synthesis = {each.name: load(synthesis_graph(each.name)) for each in profiles}
        self.voices = self._synthesis[profiles[0].name].tables(VOICE, slot_count)
        self._callers: dict[int, _Caller] = {}
        self._positions = np.zeros(slot_count, np.int64)
        self._phases = np.zeros((slot_count, 1, 1))

    def start(self, slot: Slot, log_pitch: float) -> None:
        self._callers[slot.index] = _Caller(PitchMapper(log_pitch))

    def set_pitch(self, slot: Slot, log_pitch: float) -> None:
        self._callers[slot.index].pitch.target = log_pitch

    def restart(self, slot: Slot) -> None:
        self._analysis.forget(slot.index)
        self._synthesis[slot.profile.name].forget(slot.index)
        self._positions[slot.index] = self._phases[slot.index] = 0

    def step(self, slots: Sequence[Slot], audio: Samples) -> Samples:
        rows = np.array([slot.index for slot in slots])
        callers = [self._callers[slot.index] for slot in slots]
        positions, tokens = self._positions[rows], audio.shape[1] // TOKEN_SAMPLES
        wave = without_offsets(audio, [caller.offset for caller in callers])
        heard = self._analysis.run({"wave": wave}, rows, positions, tokens)
        inputs = {
            "content": heard["content"],
            "prosody": _restyle(callers, heard),
            "noise": standard_noise(slots, wave.shape[1:]),
            "slots": rows,
            "position": positions,
            "phase": self._phases[rows],
        }
        synthesis = self._synthesis[slots[0].profile.name]
        made = synthesis.run(inputs | self.voices, rows, positions, tokens)
        self._positions[rows], self._phases[rows] = positions + tokens, made["next_phase"]
        return made["wave"]

    def enrol(self, reference: Reference, judge: bool, index: int) -> Enrolling:
        assert reference.samples is not None
        return enrol(reference.samples, judge, index, self.enrolment_graphs)

    @cached_property
    def enrolment_graphs(self) -> Graphs:
        # It runs on a whole reference at once, and must not hold on to that much memory.
        voice = self._load("voice", keep_memory=False)
        return Graphs(self._analysis, self._load("traits"), voice, self._load("rehearsal"))


def _restyle(callers: Sequence[_Caller], heard: dict[str, Samples]) -> Samples:
    """The prosody to speak with: at the voice's pitch, and silent where there is only hum."""
    spoken: list[float] = []
    tracks = heard["prosody"].tolist(), heard["unsteadiness"].tolist(), heard["fbank"]
    for caller, prosody, unsteadiness, fbank in zip(callers, *tracks, strict=True):
        for token, unsteady in enumerate(unsteadiness):
            frames = slice(FRAMES_PER_TOKEN * token, FRAMES_PER_TOKEN * (token + 1))
            muted = caller.hum.is_only_hum(fbank[frames], unsteady)
            for pitch_hz, voicing, level in prosody[frames]:
                if muted:
                    voicing, level = 0, SILENT_LEVEL
                spoken += caller.pitch(pitch_hz, voicing, level), voicing, level
    return np.array(spoken, np.float32).reshape(heard["prosody"].shape)
