"""Learns a voice from reference audio, in steps short enough to share a core with live streams."""

from collections.abc import Generator
from typing import NamedTuple, TypeAlias

import numpy as np

from meanvc_core.errors import UnfitVoiceError
from meanvc_core.runtime.bundle import Manifest
from meanvc_core.runtime.graph import Graph
from meanvc_core.runtime.reference import TOKENS_PER_SECOND, find_speech, require_voice, widened
from meanvc_core.runtime.timbre import Timbre
from meanvc_core.units import TOKEN_SAMPLES, Samples

STEP_TOKENS = 32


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


def enrol(
    reference: Samples, judge: bool, slot: int, analysis: Graph, traits: Graph, voice: Graph
) -> Enrolling:
    """`reference` comes from `join_references`. Yields after each step.

    A voice that was accepted once is not judged again, so no later model can refuse it.
    """
    analysis.forget(slot)
    traits.forget(slot)
    rows, steps = np.array([slot]), []
    for start in range(0, len(reference) // TOKEN_SAMPLES, STEP_TOKENS):
        wave = reference[None, start * TOKEN_SAMPLES : (start + STEP_TOKENS) * TOKEN_SAMPLES]
        place = rows, np.array([start]), wave.shape[1] // TOKEN_SAMPLES
        step = analysis.run({"wave": wave}, *place)
        steps.append(step | traits.run({"fbank": step["fbank"]}, *place))
        yield
    heard = {name: np.concatenate([step[name][0] for step in steps]) for name in steps[0]}
    speech = find_speech(heard["prosody"], heard["unsteadiness"])
    if judge or not speech.seconds:
        require_voice(reference, speech)
    yield
    # Long pauses say nothing of the voice, and would dilute what does.
    kept = widened(speech.spoken, TOKENS_PER_SECOND // 2)
    inputs = {name: heard[name][None, kept] for name in ("traits", "content")}
    tensors = {name: batch[0] for name, batch in voice.run(inputs, rows, rows, 0).items()}
    log_pitch = float(np.median(np.log(heard["prosody"][speech.voiced.ravel(), 0])))
    return Enrolment(Timbre(log_pitch, tensors), speech.seconds)


def finish(enrolling: Enrolling) -> Enrolment:
    """Run an enrolment to its end, where nothing else needs the core."""
    try:
        while True:
            next(enrolling)
    except StopIteration as done:
        enrolment: Enrolment = done.value
        return enrolment
