"""The correction that enrolment solves for, through the int8 engine."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn.functional import pad

from meanvc_core.audio.references import join_references
from meanvc_core.nn.corrector import FEATURES, Equations
from meanvc_core.nn.export import CORRECTION
from meanvc_core.presets import presets
from meanvc_core.runtime.engine import Engine
from meanvc_core.runtime.enrolment import Reference, finish
from meanvc_core.runtime.reference import token_power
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


def gated(speech):
    """Hiss under the words, and digital silence between them."""
    speaking = np.repeat(token_power(speech) > 1e-5, 320)
    return (speech + noise(len(speech) / RATE, rms=0.015)) * speaking


def telephoned(speech):
    hertz = np.fft.rfftfreq(len(speech), 1 / RATE)
    return np.fft.irfft(np.fft.rfft(speech) * ((hertz > 300) & (hertz < 3400)))


@pytest.mark.parametrize(
    ("harm", "band"),
    [
        (lambda speech: speech + noise(12, rms=0.015), (4000, 8000)),
        (lambda speech: speech + tone(1000, 12, amplitude=0.02), (975, 1050)),
        (gated, (4000, 8000)),
        (telephoned, (75, 250)),
        (telephoned, (4000, 8000)),
    ],
    ids=["hiss", "tone", "gated hiss", "no bass", "no treble"],
)
def test_harm_to_a_reference_stays_out_of_the_voice(engine, enrol, speech, fast, harm, band):
    voice = enrol(harm(presets()["cedar"].reference()[: 12 * RATE]))
    with_it, without = (
        usual_db(convert(engine, x, speech, fast), *band) for x in (voice, uncorrected(voice))
    )
    assert with_it == pytest.approx(without, abs=1.5)


@given(seed=st.integers(0, 100), tokens=st.integers(1, 6000))
def test_the_solution_is_the_ridge_regression(seed, tokens):
    torch.manual_seed(seed)
    features = torch.randn(tokens, FEATURES) / 20 + torch.randn(FEATURES) / 2
    gram, moment = features.T @ features, features.T @ torch.randn(2, tokens, 80)
    no_drift = Equations(pad(gram, (0, 1, 0, 1))[None, None], pad(moment, (0, 0, 0, 1))[None])
    expected = torch.linalg.solve(gram.double() + torch.eye(FEATURES), moment.double())
    assert_allclose(no_drift.solve()[0], expected, atol=1e-4)


def test_all_of_a_long_reference_counts(enrol):
    low, high = (np.resize(presets()[name].reference(), 45 * RATE) for name in ("basalt", "lark"))
    one_way, other_way, first_alone = (
        enrol(np.concatenate(parts)).tensors["speaker"]
        for parts in ([low, high], [high, low], [low])
    )
    assert abs(one_way - other_way).mean() < abs(one_way - first_alone).mean() / 3


def test_one_enrolment_leaves_nothing_to_the_next(enrol, speech):
    first, _, again = map(enrol, (speech, presets()["lark"].reference(), speech))
    assert_array_equal(again.tensors[CORRECTION], first.tensors[CORRECTION])


@pytest.mark.parametrize("steps", [3, 22], ids=["listening", "rehearsing"])
def test_an_abandoned_enrolment_leaves_nothing_in_memory(model, fast, speech, steps):
    engine = Engine(model, 1, [fast])
    graphs = engine._pipeline.enrolment_graphs
    tables = [x for graph in graphs for x in (graph._rings | graph._carried).values()]
    enrolling = engine.enrol(Reference(join_references([speech])))
    for _ in range(steps):
        next(enrolling)
    assert any(table.any() for table in tables)
    enrolling.close()
    assert not any(table.any() for table in tables)
