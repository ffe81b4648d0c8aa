"""Each network gives the same output whole and in pieces."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from meanvc_core.nn.decoder import DecoderState
from meanvc_core.nn.encoders import Prosody
from meanvc_core.nn.model import SCHEDULES
from meanvc_core.nn.sequence import windows
from meanvc_core.nn.vocoder import pulse_train

CUTS = [(0, 2), (2, 4), (4, 10), (10, 12), (12, 50), (50, 100)]  # in tokens
schedules = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)


def in_pieces(layer, *inputs):
    """Call `layer(*pieces, state)` along the cuts, and join what it returns."""
    state, results = None, []
    for start, end in CUTS:
        pieces = [x[:, start * x.shape[1] // 100 : end * x.shape[1] // 100] for x in inputs]
        result, state = layer(*pieces, state)
        results.append(result)
    return torch.cat(results, 1)


@pytest.fixture(scope="module")
def heard(network, wave):
    return network.analyse(wave)[0]


@pytest.fixture(scope="module")
def voice(network, wave):
    return network.enrol(wave)


@given(size=st.integers(2, 6), dilation=st.integers(1, 4), cut=st.integers(1, 11))
def test_windows_hold_the_rows_that_came_before(size, dilation, cut):
    x = torch.arange(1.0, 13.0).reshape(1, 12, 1)
    first, past = windows(x[:, :cut], None, size, dilation)
    second, _ = windows(x[:, cut:], past, size, dilation)
    ages = dilation * torch.arange(size - 1, -1, -1)
    assert torch.equal(torch.cat([first, second], 1)[..., 0], (x - ages).clamp(min=0))


@pytest.mark.parametrize("part", ["fbank", "content", "prosody", "unsteadiness"])
def test_analysis_streams(network, wave, part):
    def analyse(wave, state=None):
        analysis, state = network.analyse(wave, state)
        result = getattr(analysis, part)
        return torch.cat(result, -1) if part == "prosody" else result, state

    assert_close(in_pieces(analyse, wave), analyse(wave)[0], atol=1e-3, rtol=1e-3)


def test_timbre_encoder_streams(network, heard):
    whole, _ = network.timbre(heard.fbank)
    assert_close(in_pieces(network.timbre, heard.fbank), whole, atol=1e-4, rtol=0)


@schedules
def test_decoder_and_vocoder_stream(network, heard, voice, schedule):
    def synthesise(content, prosody, noise, state=None):
        prosody = Prosody(*prosody.chunk(3, -1))
        return network.synthesise(content, prosody, noise, voice, schedule, state)

    noise = torch.randn(1, 32000, generator=torch.Generator().manual_seed(0))
    inputs = heard.content, torch.cat(heard.prosody, -1), noise
    whole, _ = synthesise(*inputs)
    assert whole.std() > 0.01
    assert_close(in_pieces(synthesise, *inputs), whole, atol=1e-4, rtol=0)


@schedules
def test_decoder_is_the_same_a_year_into_a_stream(network, heard, voice, schedule):
    def mel_from(position):
        state = DecoderState(torch.tensor([position]))
        return network.decoder(heard.content, heard.prosody, voice, schedule, state)[0]

    assert_close(mel_from(50 * 3600 * 24 * 365), mel_from(100), atol=1e-4, rtol=0)


def test_pulses_that_land_on_a_sample_are_finite():
    pulses, phase = pulse_train(torch.full((1, 4, 1), 250.0))
    assert pulses.max() == pytest.approx(8 - 1 / 8)
    assert phase.item() == 0
