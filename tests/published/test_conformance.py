"""The authors' arithmetic: vectors from their modules, with stand-in weights."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from meanvc_core.mel import mel_spectrogram, prompt_spectrogram
from meanvc_core.nn.attention import Rotation
from meanvc_core.nn.meanflow.cascade import Cascade
from meanvc_core.nn.meanflow.fbank import LEAD_SAMPLES, FbankState
from meanvc_core.nn.meanflow.upsampling import upsample, upsample_whole
from meanvc_core.nn.meanflow.vocos import REACH_FRAMES, VocosState
from meanvc_core.published import layouts
from meanvc_core.published.checkpoint import Checkpoint
from meanvc_core.published.releases import release_named
from meanvc_core.published.speaker import read_speaker_encoder
from meanvc_core.training.config import NewDecoder
from meanvc_core.training.flows.papers import StudyFlow
from meanvc_core.training.mean_flow import Draw, mean_flow_loss
from tests.published.stand_ins import Inventor, normal

V2_40, V2_120, V1 = "meanvc2-40ms", "meanvc2-120ms", "meanvc-200ms"
START = torch.tensor([0])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def load():
    @cache
    def load(name):
        model, file = Cascade(release_named(name).flow).eval(), Inventor()
        layouts.read_decoder(file, model.decoder, model.timbre)
        layouts.read_vocoder(file, model.vocoder)
        file.has = lambda _: name == V1  # only its encoder normalises
        layouts.read_encoder(file, model.encoder)
        return model

    return load


def vectors(name):
    """Each with a batch axis."""
    with np.load(Path(__file__).with_name("vectors") / f"{name}.npz") as arrays:
        return {key: torch.tensor(array)[None] for key, array in arrays.items()}


def same(actual, expected, tolerance=1e-4):
    assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


def spans_of(fbank):
    return fbank.unfold(1, 7, 4).mT


def conditioned(model, content, case, prompt=None):
    voice = model.voice(case["spk"])
    speaker = voice.pop("speaker")
    coloured = model.timbre(content, **(voice or {"prompt": prompt, "bias": 0}))
    return model.decoder.condition(coloured, speaker), coloured


def streamed(decoder, noise, condition, steps):
    moments, past, mels = decoder.moments(steps), decoder.no_past(1), []
    for start in range(0, noise.shape[1], decoder.chunk):
        frames = torch.arange(start, min(start + decoder.chunk + decoder.future, noise.shape[1]))
        rotation = Rotation.at(frames[None])
        draft = decoder.draft(noise[:, frames], condition[:, frames], moments[0], rotation)
        mel, past = decoder.sample_chunk(draft, moments, frames[:1], past)
        mels.append(mel)
    return torch.cat(mels, 1)


def moment(decoder):
    return decoder.moment(torch.tensor([0.75]), torch.tensor([0.25]))


def test_front_ends(load):
    case = vectors("frontend")
    wave = case["pcm"] / 32768
    same(load(V1).fbank.of_frames(wave.unfold(1, 400, 160)), case["fbank"], 1e-3)
    same(prompt_spectrogram(wave[0].numpy()), case["mel_v1"][0])
    same(mel_spectrogram(wave[0].numpy()), case["mel_v2"][0])


def test_a_stream_is_framed_as_one_file_after_a_moment_of_silence(load):
    fbank, wave = load(V1).fbank, vectors("frontend")["pcm"][:, :9600] / 32768
    state, spans = FbankState(), []
    for part in wave.split([640, 1920, 640, 6400], 1):
        made, state = fbank(part, state)
        spans.append(made)
    padded = torch.nn.functional.pad(wave, (LEAD_SAMPLES, 0))
    same(torch.cat(spans, 1), spans_of(fbank.of_frames(padded.unfold(1, 400, 160))), 1e-3)


@pytest.mark.parametrize(
    ("name", "key"), [(V2_40, "v2_80ms"), (V2_120, "v2_160ms"), (V1, "v1_200ms")]
)
def test_encoder_whole_and_by_chunks(load, name, key):
    case, encoder = vectors("encoder"), load(name).encoder
    spans = spans_of(case["fbank"])
    same(encoder(spans, START)[0], case[key])
    state = None
    for start in range(0, 20, encoder.chunk):
        chunk = slice(start, start + encoder.chunk)
        features, state = encoder(spans[:, chunk], START + start, state)
        same(features, case[key][:, chunk])


def test_encoder_caches(load):
    case, encoder = vectors("encoder"), load(V2_40).encoder
    _, state = encoder(spans_of(case["fbank"]), START)
    for index, (pairs, gated) in enumerate(state):
        by_head = pairs.reshape(4, 2, 4, 64).permute(2, 0, 1, 3).flatten(2)
        same(by_head, case["v2_80ms_att_cache"][0, index])
        up = encoder.layers[index].convolution.up
        inputs = torch.cat([case["v2_80ms_cnn_cache"][0, index].mT, torch.zeros(1, 1, 256)], 1)
        expected = torch.nn.functional.glu(up(inputs))
        same(gated, expected[:, :8] - expected[:, 8:])


def test_the_encoders_offset_is_absolute_until_it_stops_rising(load, monkeypatch):
    case, encoder = vectors("encoder"), load(V2_40).encoder
    spans = spans_of(case["fbank"])
    assert torch.equal(encoder(spans, START + 300)[0], encoder(spans, START + 10**10)[0])
    monkeypatch.setattr(encoder, "last_offset", 5000)
    same(encoder(spans, START + 1000 - 4)[0], case["v2_80ms_offset1000"])


def test_upsampling():
    case = vectors("upsample")
    same(upsample_whole(case["bnf"]), case["whole"])
    first, past = upsample(case["bnf"][:, :3], START)
    same(torch.cat([first, upsample(case["bnf"][:, 3:], START + 3, past)[0]], 1), case["causal"])


@pytest.mark.parametrize(("name", "file"), [(V2_40, "dit_v2_40ms"), (V2_120, "dit_v2_120ms")])
def test_frc_and_utte(load, name, file):
    case, model = vectors(file), load(name)
    decoder, noise = model.decoder, case["noise"]
    times = decoder.embed_t(torch.tensor([0.75])) + decoder.embed_r(torch.tensor([0.25]))
    same(times, case["time_embedding"])
    same(model.timbre.keys.memory(case["spk"]), case["memory_k"])
    same(model.timbre.values.memory(case["spk"]), case["memory_v"])
    condition, coloured = conditioned(model, case["cond"], case)
    same(coloured[:, :8], case["timbre"])
    same(decoder.velocity(noise, condition, moment(decoder)), case["whole_u"])
    same(decoder.velocity(noise, decoder.no_condition, moment(decoder)), case["whole_u_uncond"])
    for steps in (1, 2):
        mel = noise
        for step in decoder.moments(steps):
            mel = mel - step.span * decoder.velocity(mel, condition, step)
        same(mel, case[f"whole_{steps}step"])
    for steps in (1, 2, 3):
        same(streamed(decoder, noise, condition, steps), case[f"stream_{steps}step"])


def test_card_and_mrte(load):
    case, model = vectors("dit_v1"), load(V1)
    condition, coloured = conditioned(model, case["cond"], case, case["prompt"])
    same(coloured[:, :8], case["timbre"])
    for steps in (1, 2):
        same(streamed(model.decoder, case["noise"], condition, steps), case[f"stream_{steps}step"])
    inputs = case["noise"][:, :160], condition[:, :160], moment(model.decoder), case["clean"]
    same(model.decoder.velocity(*inputs), case["train_u"])


def test_vocos(load):
    case, vocoder = vectors("vocos"), load(V1).vocoder
    same(vocoder.spectra(case["mel"])[:, :8], case["head_first8"])
    same(vocoder.decode(case["mel"]), case["audio"])
    same(vocoder.inverse_stft(case["loud_head"]), case["loud_audio"])


@pytest.mark.parametrize("future", [0, 1, 5, REACH_FRAMES])
def test_a_streamed_frame_has_all_of_its_past_and_the_stated_future(load, future):
    vocoder, state, made = load(V1).vocoder, VocosState(), []
    mel = torch.rand(1, 96, 80, generator=torch.Generator().manual_seed(0)) * 2 - 1
    for part in mel.split([8, 16, 8, 64], 1):
        wave, state = vocoder(part, 8, future, state)
        made.append(wave)
    # The last two chunks' frames, each from one pass over all that had arrived by then.
    spectra = [
        vocoder.spectra(mel[:, :end])[:, end - 8 - future : end - future] for end in (88, 96)
    ]
    expected = vocoder.inverse_stft(torch.cat(spectra, 1))[:, 160:-160]
    same(torch.cat(made, 1)[:, -expected.shape[1] :], expected)


def test_speaker_encoder(speaker_checkpoint):
    case, encoder = vectors("speaker"), read_speaker_encoder(Checkpoint.open(speaker_checkpoint))
    states = torch.tensor(normal("input.hidden", (25, 40, 1024)), dtype=torch.float32)
    same(encoder.head(states[None]), case["head_embedding"])
    same(encoder.states(case["pcm"] / 32768)[:, :, ::12, :32], case["hidden_probe"])
    same(encoder(case["pcm"] / 32768), case["embedding"])


def test_mean_flow_loss(load):
    case, model = {key: x[0] for key, x in vectors("loss_v2_40ms").items()}, load(V2_40)
    flow = StudyFlow(None, NewDecoder(chunking="frc", width=16))
    flow.decoder, flow.timbre = model.decoder, model.timbre
    examples = {"features": case["cond"], "embedding": case["spk"]}
    field, unconditional = (flow.field(examples, x > 0) for x in (case["dropped"], case["t"]))
    draw = Draw(case["noise"], case["t"], case["r"])
    loss, error = mean_flow_loss(field, case["mel"], draw, unconditional)
    assert_allclose([loss, error], [case["loss"][0], case["mse"][0]], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "file"), [(V2_40, "chain_v2_40ms"), (V2_120, "chain_v2_120ms"), (V1, "chain_v1")]
)
def test_whole_chains(load, name, file):
    case, model = vectors(file), load(name)
    wave = case["pcm"] / (32768 if name == V1 else 32767)
    spans = spans_of(model.fbank.of_frames(wave.unfold(1, 400, 160)))
    features, _ = model.encoder(spans[:, : case["bnf"].shape[1]], START)
    same(features, case["bnf"])
    if name == V1:
        prompt = torch.tensor(prompt_spectrogram(case["prompt_pcm"][0].numpy() / 32768))[None]
        condition, _ = conditioned(model, upsample(features, START)[0], case, prompt)
    else:
        condition, _ = conditioned(model, upsample_whole(features), case)
    mel = streamed(model.decoder, case["noise"], condition, steps=2)
    same(mel, case["mel"])
    if "audio" in case:
        same(model.vocoder.decode(mel), case["audio"])
