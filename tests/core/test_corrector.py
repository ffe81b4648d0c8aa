"""The correction that enrolment solves for, through the int8 engine."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from meanvc_core.audio.references import join_references
from meanvc_core.presets import presets
from meanvc_core.runtime.enrolment import CORRECTION, Reference, finish
from meanvc_core.runtime.timbre import Timbre
from tests.support import RATE, convert, noise, tone


@pytest.fixture(scope="module")
def enrol(engine):
    return lambda wave: finish(engine.enrol(Reference(join_references([wave])))).timbre


def uncorrected(timbre):
    return Timbre(timbre.log_pitch, timbre.tensors | {CORRECTION: 0 * timbre.tensors[CORRECTION]})


def usual_db(wave, low_hz, high_hz):
    frames = wave[: len(wave) // 640 * 640].reshape(-1, 640) * np.hanning(640)
    power = np.abs(np.fft.rfft(frames)[:, low_hz // 25 : high_hz // 25]) ** 2
    return 10 * np.log10(power.sum(1)).mean()


@pytest.mark.parametrize(("hertz", "gain"), [(1500, 4), (3000, 0.25)])
def test_it_restores_a_colour_that_the_tokens_miss(engine, enrol, speech, profile, hertz, gain):
    plain, band = presets()["cedar"].reference(), (hertz - 75, hertz + 75)
    inside = abs(np.fft.rfftfreq(len(plain), 1 / RATE) - hertz) < 110
    coloured = np.fft.irfft(np.fft.rfft(plain) * np.where(inside, gain, 1))
    voices = enrol(plain), enrol(coloured)

    def miss_db(*voices):
        before, after = (usual_db(convert(engine, x, speech, profile), *band) for x in voices)
        return abs(after - before - 20 * np.log10(gain))

    assert miss_db(*voices) < 0.9 * miss_db(*map(uncorrected, voices))


@pytest.mark.parametrize(
    ("background", "low_hz", "high_hz"),
    [(noise(12, rms=0.015), 4000, 8000), (tone(1000, 12, amplitude=0.02), 970, 1030)],
    ids=["hiss", "tone"],
)
def test_a_references_background_stays_out_of_the_voice(
    engine, enrol, speech, fast, background, low_hz, high_hz
):
    voice = enrol(presets()["cedar"].reference()[: len(background)] + background)
    with_it, without = (
        usual_db(convert(engine, x, speech, fast), low_hz, high_hz)
        for x in (voice, uncorrected(voice))
    )
    assert with_it < without + 1.5


def test_one_enrolment_leaves_nothing_to_the_next(enrol, speech):
    first, _, again = map(enrol, (speech, presets()["lark"].reference(), speech))
    assert_array_equal(again.tensors[CORRECTION], first.tensors[CORRECTION])
