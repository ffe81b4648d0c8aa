"""Remake the preset voices: make_presets.py SPEAKERS_FOLDER NARRATION

SPEAKERS_FOLDER has a folder of recordings for each speaker. NARRATION is synthetic speech.
Each preset is the narration converted to the mean of several speakers who sound alike.
"""

import sys
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from meanvc_core.audio.reading import find_audio, read_path
from meanvc_core.audio.references import join_references
from meanvc_core.audio.writing import write_audio
from meanvc_core.errors import BadReferenceError
from meanvc_core.offline import OfflineConverter
from meanvc_core.presets import CATALOGUE, Preset
from meanvc_core.runtime.bundle import Bundle
from meanvc_core.runtime.enrolment import Reference
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.reference import snr_db
from meanvc_core.runtime.timbre import Timbre

PRESETS = {
    "basalt": (90, "Deep, masculine"),
    "lark": (245, "High, feminine"),
    "cedar": (112, "Low, masculine"),
    "coral": (205, "Medium, feminine"),
    "flint": (138, "Light, masculine"),
    "amber": (172, "Low, feminine"),
}
BLENDED, CANDIDATES, CLEAN_DB = 8, 20, 30


def clean_speakers(converter: OfflineConverter, folder: Path) -> dict[str, Timbre]:
    speakers = {}
    for speaker in sorted(folder.iterdir()):
        reference = join_references([read_path(path) for path in find_audio(speaker)])
        if snr_db(reference) > CLEAN_DB:
            try:
                speakers[speaker.name] = converter.enrol(Reference(reference))
            except BadReferenceError as error:
                print(f"{speaker.name}: {error}")
    return speakers


def choose(speakers: dict[str, Timbre], pitch_hz: float, taken: list[Timbre]) -> list[str]:
    """Speakers near this pitch who sound like each other, and least like the presets so far."""

    def likeness(name: str, other: Timbre) -> float:
        return float(np.mean(speakers[name].tensors["speaker"] * other.tensors["speaker"]))

    def merit(group: list[str]) -> float:
        mean = blend([speakers[name] for name in group])
        rivals = [np.mean([likeness(name, rival) for name in group]) for rival in taken]
        return float(np.mean([likeness(name, mean) for name in group]) - max(rivals, default=0))

    near = sorted(speakers, key=lambda name: abs(speakers[name].log_pitch - np.log(pitch_hz)))
    near = near[:CANDIDATES]
    groups = [sorted(near, key=lambda n: -likeness(n, speakers[lead]))[:BLENDED] for lead in near]
    return max(groups, key=merit)


def blend(voices: list[Timbre]) -> Timbre:
    tensors = {key: np.mean([v.tensors[key] for v in voices], 0) for key in voices[0].tensors}
    return Timbre(float(np.mean([voice.log_pitch for voice in voices])), tensors)


def main(speakers_folder: Path, narration: Path) -> None:
    model = Model(Bundle.open(), "fp32")
    source = join_references([read_path(narration)])
    made: list[Preset] = []
    taken: list[Timbre] = []
    with OfflineConverter(model, model.manifest.profile("relaxed")) as converter:
        speakers = clean_speakers(converter, speakers_folder)
        for name, (pitch_hz, description) in PRESETS.items():
            group = choose(speakers, pitch_hz, taken)
            taken.append(Timbre(np.log(pitch_hz), blend([speakers.pop(n) for n in group]).tensors))
            made.append(Preset(name=name, description=description, blend_of=sorted(group)))
            audio = np.concatenate(list(converter.convert([source], taken[-1], seed=0)))
            with made[-1].path.open("wb") as file:
                write_audio(file, audio, "flac")
    made.sort(key=lambda preset: PRESETS[preset.name])
    CATALOGUE.write_bytes(TypeAdapter(list[Preset]).dump_json(made, indent=2) + b"\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
