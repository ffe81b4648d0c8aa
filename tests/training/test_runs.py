"""Whole runs from the command line: killed, shared between processes, and served."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from meanvc_core.errors import CheckpointError
from meanvc_core.nn.weights import average_into
from meanvc_core.presets import SAMPLE
from meanvc_core.runtime.bundle import DEFAULT_BUNDLE, WEIGHTS
from meanvc_core.training.config import FlowConfig, RefineConfig, TrainingError
from meanvc_core.training.corpus import Recording, write_corpus
from meanvc_core.training.run import save, train
from meanvc_core.training.stage import Learner
from meanvc_core.training.stages.flow import MeanFlow
from tests.harness import MEANVC, eventually, free_port, own_network
from tests.support import ROOT, lag_ms, noise, saved

STUDY = "steps = 60\npool_batches = 2\nnew_decoder = {chunking = 'frc', width = 32}"


@pytest.fixture
def run_file(tmp_path, corpus):
    def run_file(name, settings=STUDY):
        (path := tmp_path / f"{name}.toml").write_text(f"""
            corpora = [{{folder = '{corpus}'}}]
            output = '{tmp_path / name}'
            checkpoints = 1
            resume_seconds = 0
            device = "cpu"
            batch = {{size = 2, source_tokens = 24, reference_tokens = 48}}
            {settings}
        """)
        return path

    return run_file


def result_of(path):
    folder = path.with_suffix("")
    return [(folder / name).read_bytes() for name in ("weights-1.safetensors", "losses.jsonl")]


def test_a_killed_run_goes_on_exactly(run_file):
    whole, killed = run_file("whole"), run_file("killed")
    list(train(MeanFlow, FlowConfig.read(whole)))
    with subprocess.Popen([*MEANVC, "train", "flow", killed]) as process:
        eventually((killed.with_suffix("") / "state.pt").exists)
        process.kill()
    resumed = [report.steps for report in train(MeanFlow, FlowConfig.read(killed))]
    assert 10 < resumed[0] <= resumed[-1] == 60
    assert result_of(killed) == result_of(whole)

    board = EventAccumulator(str(whole.with_suffix("") / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("flow")] == [10, 20, 30, 40, 50, 60]
    assert set(board.Tags()["audio"]) == {"vocoded", "one step"}
    with pytest.raises(TrainingError, match="holds another run, which differs in: seed"):
        next(train(MeanFlow, FlowConfig.read(whole).model_copy(update={"seed": 1})))


SHARING = """
import os, sys, torch
from pathlib import Path
from meanvc_core.training.config import FlowConfig
from meanvc_core.training.run import train
from meanvc_core.training.stages.flow import MeanFlow

class Watched(MeanFlow):
    def step(self, index):
        loss = super().step(index)
        torch.save((loss, self.model.dit.head.weight), f"{sys.argv[1]}.{os.environ['RANK']}")
        return loss

list(train(Watched, FlowConfig.read(Path(sys.argv[1]))))
"""


@pytest.mark.slow
def test_processes_learn_from_different_examples_and_stay_alike(run_file, tmp_path, monkeypatch):
    path = run_file("shared", STUDY.replace("60", "10"))
    (script := tmp_path / "share.py").write_text(SHARING)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with own_network():
        place = "--master-addr", "127.0.0.1", "--master-port", str(free_port())
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *place]
        subprocess.run([*torchrun, script, path], check=True)
    (first, ours), (second, theirs) = (torch.load(f"{path}.{rank}") for rank in (0, 1))
    assert first["flow"] != second["flow"]
    assert ours.any()
    assert ours.equal(theirs)
    assert json.loads(result_of(path)[1])["step"] == 10


@pytest.mark.slow
def test_a_student_ends_as_a_bundle_that_is_served(run_file, start_server, speech):
    path = run_file("student", "steps = 2\ncontent_blocks = 6\nname = 'student'")
    subprocess.run([*MEANVC, "train", "distil", path], check=True)
    bundle = path.with_suffix("") / "bundle"
    assert not any("content.trunk.blocks.6" in name for name in load_file(bundle / WEIGHTS))
    call = start_server(model=bundle, max_delay_ms=60000).stream(saved(speech)[-len(speech) * 2 :])
    assert call.messages[0]["model"] == "student"
    assert abs(lag_ms(speech, call.samples())) <= 10


def test_a_gradient_that_is_not_finite_is_skipped():
    weight = torch.nn.Parameter(torch.ones(1))
    learner = Learner([weight], peak_rate=0.1)
    learner.rate.fill_(0.1)
    for gradient in (torch.nan, 1.0):
        weight.grad = torch.tensor([gradient])
        learner.update()
    assert weight.item() == pytest.approx(0.9)


def test_checkpoints_are_averaged_if_their_layers_agree():
    layers = [torch.nn.Linear(1, 1) for _ in range(3)]
    mean = sum(layer.bias.item() for layer in layers) / 3
    average_into(layers[0], layers[1:])
    assert layers[0].bias.item() == pytest.approx(mean)
    with pytest.raises(CheckpointError, match="different layers"):
        average_into(layers[0], [torch.nn.Linear(1, 1, bias=False)])


def test_diverged_weights_are_not_saved(tmp_path):
    layer = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(layer.bias, 1e6)
    with pytest.raises(TrainingError, match="diverged"):
        save(layer, tmp_path / "weights.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_run_that_diverges_says_so(run_file):
    class Diverging(MeanFlow):
        def step(self, index):
            return {"flow": torch.tensor(torch.nan if index == 1 or index > 10 else 1)}

    with pytest.raises(TrainingError, match="diverged by step 16"):
        list(train(Diverging, FlowConfig.read(run_file("wild"))))


def test_a_start_that_failed_can_be_put_right_but_its_speech_cannot_change(
    run_file, corpus, tmp_path
):
    copy = shutil.copytree(corpus, tmp_path / "corpus")

    def run(more=""):
        path = run_file("run", f"{STUDY.replace('60', '1')}\n{more}")
        path.write_text(path.read_text().replace(str(corpus), str(copy)))
        return list(train(MeanFlow, FlowConfig.read(path)))

    for wrong, cause in [(SAMPLE, "not a safetensors"), (DEFAULT_BUNDLE / WEIGHTS, "checkpoint")]:
        with pytest.raises(CheckpointError, match=cause):
            run(f"weights = '{wrong}'")
    assert run()[-1].written.name == "weights-1.safetensors"
    write_corpus(copy, [(Recording(speaker="", sample_count=16000, snr_db=40), noise(1))])
    with pytest.raises(TrainingError, match="speech has changed"):
        run()


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_the_recipes_are_valid(name, teacher_file, monkeypatch):
    monkeypatch.chdir(ROOT)
    recipe = tomllib.loads((ROOT / f"recipes/{name}.toml").read_text()) | {"teacher": teacher_file}
    assert RefineConfig.model_validate(recipe).weights.samefile(DEFAULT_BUNDLE / WEIGHTS)


def test_mistakes_in_a_run_are_named(run_file):
    with pytest.raises(TrainingError, match="hours"):
        FlowConfig.read(run_file("wrong", "hours = 1"))
    with pytest.raises(TrainingError, match="minutes or steps"):
        FlowConfig.read(run_file("endless", ""))


def test_nothing_in_training_can_reach_a_judge():
    sources = [path.read_text() for path in (ROOT / "meanvc_core/training").rglob("*.py")]
    assert len(sources) > 20
    assert not any("meanvc_core.evaluation" in source for source in sources)
