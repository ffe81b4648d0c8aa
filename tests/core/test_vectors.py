"""The layers against the reference outputs of the model's original, whole-utterance definition."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from meanvc_core.nn.decoder import Schedule
from meanvc_core.nn.encoders import Prosody
from meanvc_core.nn.model import VoiceConverter
from meanvc_core.nn.timbre import Timbre
from meanvc_core.nn.vocoder import VocoderState
from tests.support import ROOT, require

STARTER = ROOT.parent / "shared" / "starter"


@pytest.fixture(scope="module")
def vectors():
    require(STARTER.exists(), "the vectors hold recorded speech, so they are not in the project")
    with np.load(STARTER / "vectors.npz") as arrays:
        return {name: torch.tensor(array)[None] for name, array in arrays.items()}


@pytest.fixture(scope="module")
def starter(vectors):
    return VoiceConverter.load(STARTER / "starter.safetensors").requires_grad_(False)


@pytest.fixture(scope="module")
def prosody(vectors):
    return Prosody(*(vectors[name][..., None] for name in ("pitch", "voicing", "level")))


def test_analysis(starter, vectors, prosody):
    heard, _ = starter.analyse(vectors["source"])
    assert_close(heard.fbank, vectors["fbank"], atol=2e-3, rtol=0)
    assert_close(heard.content, vectors["content"], atol=3e-4, rtol=0)
    assert_close(heard.prosody, prosody, atol=1e-4, rtol=1e-5)


def test_timbre(starter, vectors):
    power = vectors["reference"].view(-1, 320).square().mean(1)
    gain = 0.05 / power[power > power.quantile(0.95) * 10**-2.5].mean().sqrt()
    heard, _ = starter.analyse(vectors["reference"] * gain)
    timbre = starter.timbre_of(heard)
    assert_close(timbre, Timbre(*map(vectors.get, Timbre._fields)), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("chunk", "future"), [(1, 0), (1, 1), (2, 2)])
def test_decoder(starter, vectors, prosody, chunk, future):
    voice = starter.decoder.condition(Timbre(*map(vectors.get, Timbre._fields)))
    prosody = Prosody(*(track[:, :148] for track in prosody))
    mel, _ = starter.decoder(vectors["content"][:, :74], prosody, voice, Schedule(chunk, future))
    expected = vectors[f"mel_{chunk}_{future}"][:, : 148 - 2 * future]
    assert_close(mel[:, 2 * future :], expected, atol=2e-5, rtol=0)


def test_vocoder(starter, vectors, prosody):
    state = VocoderState(noise=vectors["noise"][:, None, :160])
    wave, _ = starter.vocoder(vectors["mel_1_0"], prosody, vectors["noise"][:, 160:], state)
    assert_close(wave, vectors["wave"], atol=1e-5, rtol=0)
