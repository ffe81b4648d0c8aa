"""The exported graphs, on their ring buffers, against the layers that they came from."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from meanvc_core.audio.references import join_references
from meanvc_core.errors import BundleError
from meanvc_core.nn.export import CORRECTION, export_bundle
from meanvc_core.nn.model import SCHEDULES, VoiceConverter
from meanvc_core.presets import presets
from meanvc_core.runtime.bundle import (
    DEFAULT_BUNDLE,
    WEIGHTS,
    Bundle,
    replacing_bundle,
    synthesis_graph,
)
from meanvc_core.runtime.enrolment import Graphs, enrol, finish
from meanvc_core.runtime.graph import Graph
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.rings import VOICE
from meanvc_core.runtime.session import open_session

STEPS = [2, 2, 2, 4, 6, 2, 20, 2, 60]  # tokens: shorter and longer than every ring
SLOT = np.array([1])


@pytest.fixture(
    scope="module", params=["shipped", pytest.param("exported", marks=pytest.mark.slow)]
)
def folder(request, speech, tmp_path_factory):
    if request.param == "shipped":
        return DEFAULT_BUNDLE
    model, folder = VoiceConverter.load(DEFAULT_BUNDLE / WEIGHTS), tmp_path_factory.mktemp("bundle")
    export_bundle(model, "again", [preset.reference() for preset in presets().values()], folder)
    return folder


@pytest.fixture(scope="module")
def network(folder):
    return VoiceConverter.load(folder / WEIGHTS).requires_grad_(False)


@pytest.fixture(scope="module")
def load(folder):
    prepared = Model(Bundle.open(folder), "fp32").prepare()
    return lambda name: Graph(open_session(prepared / f"{name}.onnx"), slot_count=2)


def stream(graph, tracks, constants=None):
    results, position, phase = [], 0, np.zeros((1, 1, 1))
    for tokens in STEPS:
        inputs = {
            name: x.numpy()[:, position * x.shape[1] // 100 :][:, : tokens * x.shape[1] // 100]
            for name, x in tracks.items()
        }
        if constants:
            inputs |= constants | {"position": np.array([position]), "phase": phase}
        results.append(graph.run(inputs, SLOT, np.array([position]), tokens))
        position, phase = position + tokens, results[-1].get("next_phase")
    return {name: np.concatenate([r[name] for r in results], 1) for name in results[0]}


def test_analysis(load, network, wave):
    expected, _ = network.analyse(wave)
    heard = stream(load("analysis"), {"wave": wave})
    assert_allclose(heard["content"], expected.content, atol=1e-3)
    assert_allclose(heard["prosody"], torch.cat(expected.prosody, -1), atol=1e-3, rtol=1e-4)
    assert_allclose(heard["unsteadiness"], expected.unsteadiness, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def reference(speech):
    """Longer than a step of enrolment, and with no pause long enough to be cut."""
    return join_references([speech[3200:80000]])


@pytest.fixture(scope="module")
def tables(load, reference):
    graphs = Graphs(*map(load, Graphs._fields))
    tensors = finish(enrol(reference, True, 1, graphs)).timbre.tensors
    return {name: x[None] for name, x in tensors.items() if name.startswith(VOICE)}


def test_enrolment(network, reference, tables):
    voice = network.enrol(torch.tensor(reference)[None])
    assert_allclose(tables["voice.values"], voice.values, atol=1e-3)
    assert voice.correction.abs().max() > 0.1
    assert_allclose(tables[CORRECTION], voice.correction, atol=5e-3)


@pytest.mark.parametrize("name", SCHEDULES)
def test_synthesis(load, network, wave, reference, tables, name):
    _, content, prosody, _ = network.analyse(wave)[0]
    noise = torch.randn(1, 32000, generator=torch.Generator().manual_seed(0))
    voice = network.enrol(torch.tensor(reference)[None])
    voice = voice._replace(correction=torch.tensor(tables[CORRECTION]))
    expected, _ = network.synthesise(content, prosody, noise, voice, SCHEDULES[name])
    tracks = {"content": content, "prosody": torch.cat(prosody, -1), "noise": noise}
    made = stream(load(synthesis_graph(name)), tracks, tables | {"slots": np.array([0])})
    assert_allclose(made["wave"], expected, atol=1e-4)


def test_a_bundle_from_a_later_release_or_with_a_file_missing_is_refused(tmp_path):
    folder = shutil.copytree(DEFAULT_BUNDLE, tmp_path / "bundle")
    (folder / "voice.onnx").unlink()
    with pytest.raises(BundleError, match=r"voice\.onnx"):
        Bundle.open(folder)
    manifest = json.loads((folder / "manifest.json").read_text()) | {"format_version": 2}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match="format_version"):
        Bundle.open(folder)


def test_a_bundle_is_replaced_whole_or_not_at_all(tmp_path):
    folder = shutil.copytree(DEFAULT_BUNDLE, tmp_path / "bundle")
    with suppress(KeyboardInterrupt), replacing_bundle(folder) as unfinished:
        (unfinished / WEIGHTS).write_bytes(b"new")
        raise KeyboardInterrupt
    assert Bundle.open(folder).fingerprint == Bundle.open().fingerprint
    assert list(tmp_path.iterdir()) == [folder]
