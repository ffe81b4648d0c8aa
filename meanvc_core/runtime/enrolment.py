"""Learns a voice from reference audio, in steps short enough to share a core with live streams."""

from collections.abc import Generator
from typing import NamedTuple, TypeAlias

import numpy as np

from meanvc_core.errors import UnfitVoiceError
from meanvc_core.runtime.bundle import Manifest
from meanvc_core.runtime.graph import Graph
from meanvc_core.runtime.hum import SILENT_LEVEL, STEADY_BELOW
from meanvc_core.runtime.reference import TOKENS_PER_SECOND, find_speech, require_voice, widened
from meanvc_core.runtime.rings import Indices
from meanvc_core.runtime.timbre import Timbre
from meanvc_core.units import TOKEN_SAMPLES, Samples

STEP_TOKENS, REHEARSAL_TOKENS = 32, 64  # about 3 ms of work each
# Pooling cannot pause, so of a longer reference it takes the start of each stretch.
MOST_TOKENS, STRETCH_TOKENS = 40 * TOKENS_PER_SECOND, 3 * TOKENS_PER_SECOND

Tracks: TypeAlias = dict[str, Samples]  # [tokens, rows of a token, width] each


class Reference(NamedTuple):
    """What a voice is learnt from. Each model takes the parts that it needs."""

    samples: Samples | None  # from `join_references`
    embedding: Samples | None = None

    def require_enough_for(self, manifest: Manifest) -> None:
        if self.samples is None and not (manifest.flow and manifest.flow.generation == 2):
            raise UnfitVoiceError(
                f"The model {manifest.name!r} needs a recording of the voice, and this one has "
                "only an embedding. Enrol it with both."
            )
        if self.embedding is None and manifest.flow:
            raise UnfitVoiceError(
                f"The model {manifest.name!r} has no speaker encoder, so a voice needs an "
                "embedding. Enrol one with it, or import the model with --speaker-encoder."
            )


class Enrolment(NamedTuple):
    timbre: Timbre
    speech_seconds: float


Enrolling: TypeAlias = Generator[None, None, Enrolment]


class Graphs(NamedTuple):
    analysis: Graph
    traits: Graph
    voice: Graph
    rehearsal: Graph


def enrol(reference: Samples, judge: bool, slot: int, graphs: Graphs) -> Enrolling:
    """`reference` comes from `join_references`. Yields after each step.

    A voice that was accepted once is not judged again, so no later model can refuse it.
    """
    graphs.analysis.forget(slot)  # streams use it too
    try:
        return (yield from _learn(reference, judge, np.array([slot]), graphs))
    finally:
        for graph in graphs:
            graph.forget(slot)  # what they hold is as good as the voice, which may be deleted


def _learn(reference: Samples, judge: bool, rows: Indices, graphs: Graphs) -> Enrolling:
    heard = yield from _listen(reference, rows, graphs)
    speech = find_speech(heard["prosody"], heard["unsteadiness"].ravel())
    if judge or not speech.seconds:
        require_voice(reference, speech)
    log_pitch = float(np.median(np.log(heard["prosody"][speech.voiced][:, 0])))
    # Hum has a pitch and a level, but is background and not voice.
    heard["prosody"][heard["unsteadiness"].ravel() <= STEADY_BELOW, :, 1:] = 0, SILENT_LEVEL
    yield
    # Long pauses say nothing of the voice, and would dilute what does.
    kept = widened(speech.spoken, TOKENS_PER_SECOND // 2)
    kept &= np.arange(len(kept)) % STRETCH_TOKENS < STRETCH_TOKENS * MOST_TOKENS / kept.sum()
    heard = {name: heard.pop(name)[kept] for name in ("traits", "content", "prosody", "mel")}
    yield
    voice = graphs.voice.run(_as_batch(heard), rows, rows, 0)
    del heard["traits"]
    voice |= yield from _rehearse(heard, voice, rows, graphs.rehearsal)
    tensors = {name: batch[0] for name, batch in voice.items() if name != "background"}
    return Enrolment(Timbre(log_pitch, tensors), speech.seconds)


def _listen(reference: Samples, rows: Indices, graphs: Graphs) -> Generator[None, None, Tracks]:
    heard: Tracks = {}
    total = len(reference) // TOKEN_SAMPLES
    for start in range(0, total, STEP_TOKENS):
        wave = reference[None, start * TOKEN_SAMPLES : (start + STEP_TOKENS) * TOKEN_SAMPLES]
        tokens = wave.shape[1] // TOKEN_SAMPLES
        place = rows, np.array([start]), tokens
        step = graphs.analysis.run({"wave": wave}, *place)
        step |= graphs.traits.run({"wave": wave, "fbank": step.pop("fbank")}, *place)
        for name, x in step.items():
            part = x.reshape(tokens, x.shape[1] // tokens, -1)
            if not start:
                heard[name] = np.empty((total, *part.shape[1:]), np.float32)
            heard[name][start : start + tokens] = part
        yield
    return heard


def _rehearse(
    heard: Tracks, voice: Tracks, rows: Indices, rehearsal: Graph
) -> Generator[None, None, Tracks]:
    """Says the reference back, to find the correction that would make that more like it."""
    fixed = {name: x for name, x in voice.items() if name != "speaker"} | {"slots": 0 * rows}
    for start in range(0, len(heard["content"]), REHEARSAL_TOKENS):
        yield
        step = _as_batch({name: x[start : start + REHEARSAL_TOKENS] for name, x in heard.items()})
        position, tokens = np.array([start]), step["content"].shape[1]
        correction = rehearsal.run(fixed | step | {"position": position}, rows, position, tokens)
    return correction


def _as_batch(tracks: Tracks) -> Tracks:
    return {name: x.reshape(1, -1, x.shape[-1]) for name, x in tracks.items()}


def finish(enrolling: Enrolling) -> Enrolment:
    """Run an enrolment to its end, where nothing else needs the core."""
    try:
        while True:
            next(enrolling)
    except StopIteration as done:
        enrolment: Enrolment = done.value
        return enrolment
