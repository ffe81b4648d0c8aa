"""Converts a recording of any length in flat memory, on as many cores as there are.

It is cut at pauses into segments that are converted independently. The cuts depend on the audio
alone, so the result is the same on any number of cores.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple, TypeAlias

import numpy as np

from meanvc_core.audio.utterance import Utterance
from meanvc_core.runtime.bundle import Profile
from meanvc_core.runtime.reference import token_power
from meanvc_core.units import SAMPLE_RATE, TOKEN_SAMPLES, Samples

LONGEST = 60 * SAMPLE_RATE
CUT_WITHIN = 10 * SAMPLE_RATE  # of the end of the longest segment
LEAD_IN = 4 * SAMPLE_RATE  # heard again by the next segment, to learn the speaker's pitch
LEAD_OUT = SAMPLE_RATE // 5  # at least: the future that the last samples before a cut depend on
PAUSE_TOKENS = 5
FADE = np.linspace(0, 1, TOKEN_SAMPLES, dtype=np.float32)

Submit: TypeAlias = Callable[[Samples, int | None], Future[Samples]]
"""Starts converting whole chunks as a new stream, with a seed."""


class Segment(NamedTuple):
    audio: Samples
    start: int  # `audio[start:end]` is the part that this segment answers for
    end: int


def convert_blocks(
    blocks: Iterable[Samples], submit: Submit, profile: Profile, seed: int | None, cores: int
) -> Generator[Samples, None, None]:
    """As many samples out as in, and aligned with them, in blocks of a second or less."""
    overhang = np.zeros(0, np.float32)
    cut = _cut(blocks, max(LEAD_OUT, profile.chunk_samples + profile.lag_samples))
    for converted, start, end in _convert_ahead(cut, submit, profile, seed, cores):
        seam = converted[start : start + len(overhang)]
        seam += (overhang - seam) * (1 - FADE[: len(seam)])
        overhang = converted[end : end + len(FADE)]
        for at in range(start, end, SAMPLE_RATE):
            yield converted[at : min(at + SAMPLE_RATE, end)]


def _convert_ahead(
    segments: Iterable[Segment], submit: Submit, profile: Profile, seed: int | None, cores: int
) -> Iterator[Segment]:
    running: deque[tuple[Segment, Utterance, Future[Samples]]] = deque()

    def oldest() -> Segment:
        segment, utterance, future = running[0]
        converted = utterance.collect(future.result())
        running.popleft()
        return segment._replace(audio=converted.copy())

    try:
        for index, segment in enumerate(segments):
            utterance = Utterance(profile)
            chunks = np.concatenate([utterance.feed(segment.audio), utterance.end()])
            future = submit(chunks, None if seed is None else seed + index)
            running.append((segment, utterance, future))
            if len(running) > cores:
                yield oldest()
        while running:
            yield oldest()
    finally:
        for *_, future in running:
            future.cancel()


def _cut(blocks: Iterable[Samples], lead_out: int) -> Iterator[Segment]:
    held: list[Samples] = []
    start = 0
    for block in blocks:
        held.append(block)
        while sum(map(len, held)) > start + LONGEST + lead_out:
            audio = np.concatenate(held)
            earliest = start + LONGEST - CUT_WITHIN
            end = earliest + _quietest(audio[earliest : earliest + CUT_WITHIN])
            yield Segment(audio[: end + lead_out], start, end)
            held, start = [audio[end - LEAD_IN :]], LEAD_IN
    if length := sum(map(len, held)):
        yield Segment(np.concatenate(held), start, length)


def _quietest(audio: Samples) -> int:
    power = token_power(audio)
    first_token = int(np.convolve(power, np.ones(PAUSE_TOKENS), "valid").argmin())
    return (first_token + PAUSE_TOKENS // 2) * TOKEN_SAMPLES
