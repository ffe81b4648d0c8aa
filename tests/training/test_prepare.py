import os

import numpy as np
import pytest
from typer.testing import CliRunner

from meanvc_core.training.config import TrainingError
from meanvc_core.training.corpus import FULL_SCALE, SAMPLES_FILE, read_corpus
from meanvc_core.training.prepare import prepare
from meanvc_service.cli.train import app
from tests.support import RATE, decibels, saved, silence


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_speech_is_trimmed_levelled_and_kept_apart_by_folder(tmp_path, speech):
    padded = np.concatenate([silence(2), speech / 10, silence(2)])
    files = {"a/home/1.wav": saved(speech), "a/car/1.wav": saved(padded, rate=48000)}
    prepare(lay_out(tmp_path / "in", files), tmp_path / "out", pytest.fail)

    corpus = read_corpus(tmp_path / "out")
    car, home = corpus.recordings
    assert car.speaker == home.speaker == "a"
    assert car.sample_count == pytest.approx(home.sample_count, abs=RATE / 3)
    for wave in np.split(corpus.samples / FULL_SCALE, [car.sample_count]):
        assert decibels(wave) == pytest.approx(-27, abs=1.5)


def test_unusable_files_are_listed_and_skipped(tmp_path, speech):
    files = {
        "a/good.wav": saved(speech),
        "a/broken.mp3": b"not audio",
        "a/mute.wav": saved(silence(1)),
        "brief/1.wav": saved(speech[:RATE]),
        "loose.wav": saved(speech),
    }
    speakers = lay_out(tmp_path / "in", files)
    result = CliRunner().invoke(app, ["prepare", str(speakers), "-o", str(tmp_path / "out")])

    assert result.exit_code == 0
    assert all(name in result.stderr for name in ("broken.mp3", "mute.wav", "brief", "loose.wav"))
    assert [recording.speaker for recording in read_corpus(tmp_path / "out").recordings] == ["a"]


def test_nothing_usable_leaves_no_corpus(tmp_path):
    with pytest.raises(TrainingError, match="no usable speech"):
        prepare(lay_out(tmp_path / "in", {"a/1.wav": b""}), tmp_path / "out", print)
    with pytest.raises(TrainingError, match="not a corpus"):
        read_corpus(tmp_path / "out")


def test_a_mistake_leaves_an_earlier_corpus_whole(tmp_path, speech):
    speakers = lay_out(tmp_path / "in", {"a/1.wav": saved(speech)})
    index = prepare(speakers, tmp_path / "out", pytest.fail)
    with pytest.raises(TrainingError, match="no usable speech"):
        prepare(speakers / "a", tmp_path / "out", print)
    assert read_corpus(tmp_path / "out").recordings == index


def test_linked_folders_count_once_whatever_their_names(tmp_path, speech):
    speakers = lay_out(tmp_path / "in", {"a/1.wav": saved(speech)})
    elsewhere = lay_out(tmp_path / "elsewhere", {"1.wav": saved(speech)})
    (speakers / os.fsdecode(b"Zo\xeb")).symlink_to(elsewhere)
    (speakers / "a" / "circle").symlink_to(speakers)
    index = prepare(speakers, tmp_path / "out", pytest.fail)
    assert [recording.speaker for recording in index] == ["Zo\ufffd", "a"]


def test_a_corpus_cut_short_is_refused(tmp_path, speech):
    prepare(lay_out(tmp_path / "in", {"a/1.wav": saved(speech)}), tmp_path / "out", pytest.fail)
    (tmp_path / "out" / SAMPLES_FILE).write_bytes(bytes(100))
    with pytest.raises(TrainingError, match="holds 50"):
        read_corpus(tmp_path / "out")
