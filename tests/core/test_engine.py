"""The int8 engine's promises."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from meanvc_core.runtime.engine import Engine
from meanvc_core.runtime.limiter import CEILING
from meanvc_core.runtime.prepare import Model
from tests.support import (
    RATE,
    convert,
    decibels,
    lag_ms,
    median_pitch,
    noise,
    silence,
    spectral_distance,
)


def test_speech_comes_out_aligned_as_loud_and_at_the_voices_pitch(engine, timbres, speech, profile):
    converted = convert(engine, timbres["coral"], speech, profile)
    assert len(converted) == len(speech)
    assert abs(lag_ms(speech, converted)) <= 4
    assert decibels(converted) == pytest.approx(decibels(speech), abs=2)
    assert median_pitch(converted) == pytest.approx(205, rel=0.08)


def test_int8_is_nearer_to_fp32_than_another_seed_is(model, engine, timbres, speech, profile):
    exact = Engine(Model(model.bundle, "fp32"), 1, [profile])
    wanted = convert(exact, timbres["amber"], speech, profile)
    reseeded = convert(exact, timbres["amber"], speech, profile, seed=1)
    quantised = convert(engine, timbres["amber"], speech, profile)
    assert spectral_distance(quantised, wanted) < spectral_distance(reseeded, wanted)


@settings(max_examples=6)
@given(chunks=st.integers(1, 40))
def test_step_length_changes_nothing(engine, timbres, speech, profile, chunks):
    loud = speech[:32000] * 3
    expected = convert(engine, timbres["lark"], loud, profile, chunks_a_step=100)
    assert_array_equal(convert(engine, timbres["lark"], loud, profile, chunks), expected)


@settings(max_examples=6)
@given(neighbours=st.integers(1, 8), gain=st.sampled_from([0, 1, 16]), data=st.data())
def test_neighbours_change_nothing(engine, timbres, speech, profile, neighbours, gain, data):
    def run(slots, audio):
        steps = np.split(audio, audio.shape[1] // profile.chunk_samples, axis=1)
        made = np.concatenate([engine.step(slots, step) for step in steps], 1)
        for slot in slots:
            engine.close(slot)
        return made

    own, row = speech[6400:19200], data.draw(st.integers(0, neighbours))
    alone = run([engine.open(timbres["lark"], profile, seed=0)], own[None])
    slots = [engine.open(timbres["basalt"], profile) for _ in range(neighbours)]
    slots.insert(row, engine.open(timbres["lark"], profile, seed=0))
    audio = gain * speech[-12800 * len(slots) :].reshape(len(slots), -1)
    audio[row] = own
    assert_array_equal(run(slots, audio)[row], alone[0])


def test_output_depends_on_input_up_to_the_declared_delay_and_no_later(
    engine, timbres, speech, profile
):
    changed_from = 12800
    changed = np.concatenate([speech[:changed_from], noise(1, rms=0.2)])
    first, second = (
        convert(engine, timbres["cedar"], x, profile) for x in (speech[: len(changed)], changed)
    )
    earliest = np.flatnonzero(first != second)[0]
    assert changed_from - profile.lag_samples <= earliest < changed_from


def test_hour_three_sounds_like_minute_one(engine, timbres, speech, profile):
    def converted_at(tokens):
        slot = engine.open(timbres["flint"], profile, seed=0)
        engine._pipeline._positions[slot.index] = tokens
        made = engine.step([slot], speech[None, :64000])[0]
        engine.close(slot)
        return made

    assert spectral_distance(converted_at(3 * 3600 * 50), converted_at(60 * 50)) < 0.3


@pytest.mark.parametrize("semitones", [-7, 5])
def test_pitch_control(engine, timbres, speech, fast, semitones):
    plain, shifted = (
        median_pitch(convert(engine, timbres["amber"], speech, fast, semitones=shift))
        for shift in (0, semitones)
    )
    assert 12 * np.log2(shifted / plain) == pytest.approx(semitones, abs=0.7)


def test_pitch_follows_a_change_of_speaker(engine, timbres, speech, fast):
    high = convert(engine, timbres["lark"], speech, fast)
    meeting = np.concatenate([speech, speech, speech, high])
    converted = convert(engine, timbres["flint"], meeting, fast)
    assert median_pitch(converted[-6 * RATE :]) == pytest.approx(138, rel=0.12)


def test_loud_input_stays_under_the_ceiling(engine, timbres, speech, profile):
    converted = convert(engine, timbres["basalt"], (speech * 6).clip(-1, 1), profile)
    assert np.abs(converted).max() == pytest.approx(CEILING)


def test_silence_and_hiss_come_out_quiet(engine, timbres, profile):
    assert decibels(convert(engine, timbres["lark"], silence(2), profile)) < -90
    assert decibels(convert(engine, timbres["lark"], noise(2), profile)[RATE:]) < -70


def test_a_change_of_voice_in_mid_word_makes_no_click(engine, timbres, speech, profile):
    def sharpest(names, at):
        slot = engine.open(timbres[names[0]], profile, seed=0)
        before = engine.step([slot], speech[None, at - 6400 : at])
        engine.set_voice(slot, timbres[names[1]], 0)
        after = engine.step([slot], speech[None, at : at + 3200])
        engine.close(slot)
        return np.abs(np.diff(np.concatenate([before[0, -320:], after[0]]), 2)).max()

    loudest = 640 * np.argsort(np.square(speech[:128000]).reshape(-1, 640).sum(1))[-8:]
    for at in loudest[loudest >= 6400]:
        steady = max(sharpest([name, name], at) for name in ("basalt", "lark"))
        assert sharpest(["basalt", "lark"], at) < 1.5 * steady


def test_presets_differ(engine, timbres, speech, fast):
    converted = [convert(engine, timbre, speech, fast) for timbre in timbres.values()]
    assert len(converted) >= 4
    assert (np.diff(np.log2([median_pitch(x) for x in converted])) > 2 / 12).all()
