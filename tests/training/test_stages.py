"""Each stage learns, on the real layers."""

import pytest
import torch
from numpy.testing import assert_allclose

from meanvc_core.nn.encoders import prosody_of
from meanvc_core.nn.model import SCHEDULES, VoiceConverter
from meanvc_core.presets import SAMPLE
from meanvc_core.runtime.bundle import DEFAULT_BUNDLE, WEIGHTS
from meanvc_core.training import config
from meanvc_core.training.examples import voice_of
from meanvc_core.training.mean_flow import Draw, sample
from meanvc_core.training.pitch_labels import pitch_labels
from meanvc_core.training.run import save
from meanvc_core.training.stages.dapt import Dapt
from meanvc_core.training.stages.distil import Distil
from meanvc_core.training.stages.finetune import Finetune
from meanvc_core.training.stages.flow import MeanFlow
from meanvc_core.training.stages.pretrain import Pretrain
from meanvc_core.training.stages.refine import Refine
from meanvc_core.training.teacher import Teacher
from tests.support import noise, saved, silence, tone

CPU = torch.device("cpu")
BATCH = {"size": 2, "source_tokens": 24, "reference_tokens": 48}
SMALL = {"width": 32, "chunk_frames": 4}


@pytest.fixture
def settings(corpus, tmp_path):
    return {"corpora": [{"folder": corpus}], "output": tmp_path, "steps": 5, "batch": BATCH}


def learn(stage, steps=5):
    """On one batch again and again. Gives the terms that fell, and the parts that changed."""
    before = {name: x.clone() for name, x in stage.model.state_dict().items()}
    for learner in stage.learners:
        learner.rate.fill_(learner.peak_rate)
    history = []
    for _ in range(steps):
        torch.manual_seed(1)
        history.append(stage.step(0))
    with torch.no_grad():
        assert all(wave.std() > 1e-5 for wave in stage.samples(stage.model).values())
    changed = [name for name, x in stage.model.state_dict().items() if not x.equal(before[name])]
    fell = {name for name in history[0] if history[-1][name] < history[0][name]}
    return fell, {name.removeprefix("model.").split(".")[0] for name in changed}


def test_pretraining(settings, teacher_file):
    run = config.PretrainConfig(teacher=teacher_file, learning_rate=1e-4, **settings)
    fell, changed = learn(Pretrain(run, CPU))
    assert fell >= {"distillation", "pitch", "level", "mel", "spectrum"}
    assert changed == {"content", "prosody", "timbre", "decoder", "vocoder"}


def test_refining(settings, teacher_file):
    start = {"weights": DEFAULT_BUNDLE / WEIGHTS, "teacher": teacher_file, "learning_rate": 1e-4}
    fell, changed = learn(Refine(config.RefineConfig(**start, **settings), CPU))
    assert fell >= {"likeness", "words", "distillation", "mel", "wave_critics"}
    assert changed == {"content", "timbre", "decoder", "vocoder"}


@pytest.mark.parametrize("chunking", ["frc", "card"])
def test_mean_flows_under_each_mask(settings, chunking):
    shape = SMALL | {"chunking": chunking}
    run = config.FlowConfig(new_decoder=shape, learning_rate=3e-3, instant_share=0.5, **settings)
    assert learn(MeanFlow(run, CPU)) == ({"flow", "squared_error"}, {"decoder", "timbre"})


def test_the_default_decoder_starts_as_it_was_and_then_learns(settings):
    stage = MeanFlow(config.FlowConfig(instant_share=0.5, learning_rate=2e-5, **settings), CPU)
    examples, model = stage.examples(), stage.model.model
    prosody = prosody_of(examples)

    def one_step_and_served():
        noisy, voice = torch.randn_like(examples["mel"]), voice_of(model, examples)
        with torch.no_grad():
            mel, _ = model.decoder(
                examples["content"], prosody, voice, SCHEDULES["fast"], None, noisy
            )
            return sample(stage.model.field(examples), noisy), mel - prosody.level

    first, again = one_step_and_served(), one_step_and_served()
    assert_allclose(first[0], again[1], atol=1e-5)
    assert learn(stage) == ({"flow", "squared_error"}, {"decoder"})
    first, again = one_step_and_served(), one_step_and_served()
    assert_allclose(*first, atol=1e-5)
    assert (first[1] - again[1]).abs().max() > 1e-4
    save(stage.model, checkpoint := settings["output"] / "weights.safetensors")
    assert VoiceConverter.load(checkpoint).decoder.noise_inputs.mel.weight.any()


@pytest.mark.parametrize("shape", [SMALL | {"chunking": "card"}, None], ids=["card", "default"])
def test_dapt(settings, shape):
    stage = Dapt(config.DaptConfig(new_decoder=shape, **settings), CPU)
    fell, changed = learn(stage)
    assert (fell >= {"error", "critic"}, "decoder" in changed) == (True, True)
    examples = stage.examples()
    mel, draw = examples["mel"].requires_grad_(), Draw.like(examples["mel"], 0)
    score = stage.discriminator(examples | {"mel": mel.detach()}, mel, draw)
    assert torch.autograd.grad(score.sum(), mel)[0].abs().sum((1, 2)).all()


def test_distillation(settings):
    stage = Distil(config.DistilConfig(content_blocks=2, learning_rate=3e-5, **settings), CPU)
    fell, changed = learn(stage)
    assert fell >= {"conversion", "reconstruction", "features", "critic"}
    assert (changed, len(stage.model.content.trunk.blocks)) == ({"content", "decoder"}, 2)


def test_fine_tuning(tmp_path, speech):
    def stage(path):
        run = config.FinetuneConfig(speech=path, output=tmp_path, steps=1, batch=BATCH)
        return Finetune(run, CPU, print)

    for index in range(4):
        (tmp_path / f"{index}.wav").write_bytes(saved(speech))
    fell, changed = learn(stage(tmp_path))
    assert (fell >= {"mel", "spectrum", "likeness"}, changed) == (True, {"decoder"})
    with pytest.raises(config.TrainingError, match="has 8 s of sound"):
        stage(SAMPLE)


@pytest.mark.parametrize("hertz", [60, 123.4, 440, 700])
def test_pitch_labels_find_a_missing_fundamental(hertz):
    wave = sum(tone(harmonic * hertz, 0.5) for harmonic in (2, 3, 4))
    waves = torch.stack([torch.tensor(x) for x in (wave, noise(0.5), silence(0.5))])
    found, voiced = (x[:, 5:-5] for x in pitch_labels(waves))
    assert_allclose(found[0], hertz, rtol=0.005)
    assert voiced.float().mean((1, 2)).tolist() == [1, 0, 0]


def test_a_file_that_is_not_a_teacher_is_named():
    with pytest.raises(config.TrainingError, match="not a Whisper model"):
        Teacher.load(DEFAULT_BUNDLE / WEIGHTS)
