"""Stand-ins of all three models, from their files to a running service.

Their encoders have one layer, not six or seven, to keep the imports short. Even so each takes
half a minute, so only slow tests get the second and third.
"""

import io
import json
import subprocess
import time

import numpy as np
import psutil
import pytest
import redis
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from meanvc_client import LiveStream
from meanvc_core.audio import pcm
from meanvc_core.audio.reading import read_path
from meanvc_core.audio.references import excerpt, join_references
from meanvc_core.nn.meanflow import export
from meanvc_core.nn.meanflow.cascade import Cascade
from meanvc_core.nn.meanflow.export import vocoder_future
from meanvc_core.presets import SAMPLE, presets
from meanvc_core.published import checks, importing
from meanvc_core.published.importing import Options, import_release
from meanvc_core.published.releases import release_named
from meanvc_core.runtime.bundle import PRESET_EMBEDDINGS, RANGES, Bundle
from meanvc_core.runtime.engine import Engine
from meanvc_core.runtime.enrolment import Reference, finish
from meanvc_core.runtime.prepare import Model
from meanvc_core.training.config import FlowConfig, TrainingError
from meanvc_core.training.corpus import Recording, write_corpus
from meanvc_core.training.stages.flow import MeanFlow
from meanvc_service.voices.timbres import cache_key
from meanvc_service.workers import scheduler, wire
from tests.harness import MEANVC, RedisServer, Server
from tests.published.stand_ins import write_files
from tests.support import convert, noise, saved

pytestmark = pytest.mark.timeout(400)

V2_40, V2_120, V1 = (f"stand-in-{n}" for n in ("meanvc2-40ms", "meanvc2-120ms", "meanvc-200ms"))
slow = pytest.mark.slow
EACH_MODEL = [V2_40, pytest.param(V2_120, marks=slow), pytest.param(V1, marks=slow)]
EMBEDDING = np.random.default_rng(0).standard_normal(256, np.float32)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture(scope="module")
def bundles(request, tmp_path_factory, speech, speaker_checkpoint):
    """Only the first has a speaker encoder. The third takes one step, and fails its int8 check."""

    def imported(name, **options):
        release = release_named(name.removeprefix("stand-in-"))
        files = write_files(release, tmp_path_factory.mktemp("files"), encoder_layers=1)
        options = Options(speech=[speech], trust_torchscript=True, **options)
        return import_release(release, files, options, print)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importing, "presets", lambda: {"lark": presets()["lark"]})  # each is slow
        patch.setattr(importing, "STREAMED_SAMPLES", 32000)
        patch.setattr(export, "MOST_CALIBRATION_PIECES", 2)
        patch.setattr(checks, "INT8_FEATURES_DB", 3)  # so little calibration is not to be judged
        made = [imported(V2_40, speaker_encoder=speaker_checkpoint)]
        if any(test.get_closest_marker("slow") for test in request.session.items):
            made.append(imported(V1))
            patch.setattr(checks, "INT8_SPECTRUM_DB", 0)
            made.append(imported(V2_120, steps=1, vocoder_future=3))
    return {bundle.manifest.name: bundle for bundle in made}


@pytest.fixture(scope="module")
def engines(bundles):
    return {name: Engine(Model(bundle), slot_count=8) for name, bundle in bundles.items()}


@pytest.fixture(scope="module")
def service(bundles, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("service"), ",".join(["meanvc-base", *bundles])
    with (
        RedisServer(folder) as store,
        Server(folder, model=models, redis_url=store.url, max_delay_ms=60000) as server,
    ):
        server.store = store
        yield server


def timbre_of(engine, speech):
    return finish(engine.enrol(Reference(speech, EMBEDDING))).timbre


def test_the_excerpt_of_a_long_reference_is_its_speech(speech):
    reference = join_references([np.concatenate([noise(30, rms=0.002), speech])])
    kept = excerpt(reference, 20 * 16000)
    assert len(kept) < 10 * 16000
    assert np.square(kept).sum() > 0.98 * np.square(reference).sum()


@slow
def test_a_part_that_int8_spoils_stays_in_fp32(bundles):
    parts = {n: {k.split(".")[0] for k in load_file(b.folder / RANGES)} for n, b in bundles.items()}
    assert "vocoder" in parts[V2_40] - parts[V2_120]
    assert "decoder" in parts[V2_120]


@pytest.mark.parametrize("name", EACH_MODEL)
def test_the_engine_in_fp32_matches_pytorch(bundles, speech, name):
    profile = bundles[name].manifest.profile("relaxed" if name == V2_40 else "fast")
    model = Cascade.load(bundles[name])
    engine = Engine(Model(bundles[name], "fp32"), 1, [profile])
    wave = speech[None, :38400]
    slot = engine.open(timbre_of(engine, speech), profile, seed=0)
    noise = np.random.default_rng(0).standard_normal((1, 240, 80), np.float32)
    frames = model.flow.encoder_frames
    chunks = torch.tensor(wave).split(160 * frames, 1), torch.tensor(noise).split(frames, 1)
    with torch.no_grad():
        voice, future = model.voice_of(speech, EMBEDDING), vocoder_future(model.flow, profile)
        expected = torch.cat(list(model.stream(zip(*chunks, strict=True), voice, future)), 1)
    assert_allclose(engine.step([slot], wave), expected, atol=1e-4)


@pytest.mark.parametrize("name", EACH_MODEL)
def test_a_stream_owes_nothing_to_its_neighbours_or_its_slots_past(bundles, engines, speech, name):
    engine, profile = engines[name], bundles[name].manifest.profile()
    timbre, chunks = timbre_of(engine, speech), speech[:25600].reshape(-1, profile.chunk_samples)
    alone = engine.step([slot := engine.open(timbre, profile, seed=1)], chunks.reshape(1, -1))
    engine.close(slot)
    slot, other = engine.open(timbre, profile, seed=1), engine.open(timbre, profile)
    engine.step([other], chunks[:1])  # so that the two decode at different steps
    together = [engine.step([other, slot], np.stack([-chunk[::-1], chunk]))[1] for chunk in chunks]
    engine.close(slot)
    engine.close(other)
    assert np.array_equal(np.concatenate(together), alone[0])


@pytest.mark.parametrize("name", EACH_MODEL)
def test_output_sample_n_is_made_from_mel_frame_n(bundles, speech, name):
    """Against one pass of the vocoder, which knows nothing of lags."""
    model, profile = Cascade.load(bundles[name]), bundles[name].manifest.profile("relaxed")
    frames, mels, decode = model.flow.encoder_frames, [], model.decode
    model.decode = lambda *inputs: mels.append(made := decode(*inputs)) or made
    waves = torch.tensor(speech[None, :25600]).split(160 * frames, 1)
    with torch.no_grad():
        chunks = ((wave, torch.randn(1, frames, 80)) for wave in waves)
        streamed = torch.cat(list(model.stream(chunks, model.voice_of(speech, EMBEDDING), 27)), 1)
        whole = model.vocoder.decode(torch.cat([mel for mel, _ in mels], 1))
    lead = 720  # the silence that the model hears first
    kept = slice(8000, 16000)
    assert_allclose(streamed[0, profile.lag_samples :][kept], whole[0, lead:][kept], atol=1e-4)


@slow
def test_an_imported_model_can_be_trained_further(bundles, speech, tmp_path):
    write_corpus(tmp_path, [(Recording(speaker="a", sample_count=len(speech), snr_db=40), speech)])
    settings = {
        "corpora": [{"folder": tmp_path}],
        "output": tmp_path,
        "steps": 1,
        "pool_batches": 1,
    }
    batch = {"size": 2, "source_tokens": 16, "reference_tokens": 24}
    stage = MeanFlow(FlowConfig(model=V2_40, batch=batch, **settings), torch.device("cpu"))
    stage.learner.rate.fill_(1e-5)
    losses = []
    for _ in range(3):
        torch.manual_seed(0)
        losses.append(stage.step(0)["flow"].item())
    assert losses[-1] < losses[0]
    with pytest.raises(TrainingError, match="--speaker-encoder"):
        MeanFlow(FlowConfig(model=V1, **settings), torch.device("cpu"))


def test_a_heavy_batch_leaves_time_for_the_default_models_streams(bundles, engines, engine, fast):
    heavy = wire.Setup(
        V2_40, engines[V2_40].blank_timbre(), bundles[V2_40].manifest.profile(), 0, 0
    )
    light, replies = wire.Setup("base", engine.blank_timbre(), fast, 0, 0), []
    limits = {heavy.kind: 3}
    rig = scheduler.Scheduler(engines | {"base": engine}, limits, replies.append, lambda: 100)
    for key, setup in enumerate([*[heavy] * 5, light]):
        rig.accept(wire.Open(key, setup))
        chunk = bytes(4 * setup.profile.chunk_samples)
        rig.accept(wire.Convert(key, chunk, arrived=99 + key / 1000, deadline=101))
    while rig.work() == 0:
        pass
    for key in range(6):
        rig.accept(wire.Close(key))
    assert [list(reply.chunks) for reply in replies] == [[5], [0, 1, 2], [3, 4]]


@slow
def test_each_model_is_listed_with_its_delay_and_what_it_is(service):
    listed = {
        model["name"]: (
            model["weights"],
            model["steps"],
            *(p["delay_ms"] for p in model["profiles"]),
        )
        for model in service.http.get("/v1/models").json()["models"]
    }
    assert listed == {
        "meanvc-base": (None, 1, 40, 100),
        V2_40: ("stand-in", 2, 185, 455),
        V2_120: ("stand-in", 1, 375, 615),
        V1: ("stand-in", 2, 265, 535),
    }
    assert "random weights" in service.log.read_text()


@slow
def test_one_enrolment_serves_every_model(service, bundles, engines, speech):
    voice = service.enrol(saved(speech), embedding=npy(EMBEDDING[None])).json()["voice_id"]
    audio = pcm.encode(speech[:16001], "pcm_s16le")
    streams = {name: service.stream(audio, voice=voice, model=name) for name in bundles}
    assert [len(each.data) for each in streams.values()] == [len(audio)] * 3
    assert streams[V1].messages[0]["model"] == V1
    engine, profile = engines[V2_40], bundles[V2_40].manifest.profile()
    direct = convert(engine, timbre_of(engine, speech), speech[:16001], profile)
    assert streams[V2_40].data == pcm.encode(direct, "pcm_s16le")

    with redis.from_url(service.store.url) as client:
        key = f"meanvc:voice:{voice}"
        caches = dict(client.hscan_iter(key, "cache:*"))
        assert len(caches) == 4
        client.hdel(key, *caches)
    for name, first in streams.items():
        assert service.stream(audio, voice=voice, model=name).data == first.data


@slow
def test_the_speaker_encoder_runs_for_an_enrolment_and_then_ends(
    service, bundles, speech, speaker_checkpoint
):
    def processes():
        return set(psutil.Process(service.process.pid).children(recursive=True))

    before = processes()
    voice = service.enrol(saved(speech[:80000])).json()["voice_id"]
    assert processes() == before
    first = service.stream(bytes(640), voice=voice, model=V2_40).data
    with redis.from_url(service.store.url) as client:  # as a new import of the model would
        key = f"meanvc:voice:{voice}"
        assert client.hdel(key, f"cache:{cache_key(Model(bundles[V2_40]))}")
    aside = speaker_checkpoint.rename(speaker_checkpoint.with_suffix(".aside"))
    try:  # the embedding was kept, so nothing needs the encoder
        assert service.stream(bytes(640), voice=voice, model=V2_40).data == first != b""
    finally:
        aside.rename(speaker_checkpoint)
    (error,), _ = service.stream(voice=voice, model=V2_120)
    assert (error["code"], "no speaker encoder" in error["message"]) == ("unfit_voice", True)


@slow
def test_an_embedding_alone_serves_only_meanvc_2(service):
    voice = service.enrol(embedding=npy(EMBEDDING.astype(">f8"))).json()["voice_id"]
    codes = [service.stream(voice=voice, model=m).close_code for m in (V2_120, V1, "meanvc-base")]
    assert codes == [1000, 1008, 1008]


@pytest.mark.parametrize(
    "data",
    [
        b"RIFF",
        npy(np.ones(192)),
        npy(EMBEDDING * np.nan),
        npy(np.array([{}])),
        npy(EMBEDDING)[:300],
    ],
    ids=["audio", "shape", "nan", "pickle", "cut"],
)
def test_a_bad_embedding_is_refused(service, data):
    reply = service.enrol(embedding=data)
    assert (reply.status_code, "'voice.npy'" in reply.json()["detail"]) == (422, True)


@slow
def test_what_a_model_cannot_do_is_refused(service):
    refused = [
        service.stream(model="other"),
        service.stream(model=V2_40, pitch=2),
        service.stream({"type": "update", "pitch": 2}, model=V2_40),
        service.stream(model=V1),
    ]
    reasons = ["no model 'other'", "cannot shift pitch", "cannot shift pitch", "has no presets"]
    for transcript, reason in zip(refused, reasons, strict=True):
        assert reason in transcript.of_type("error")[0]["message"]


def test_files_over_http_and_on_the_command_line(service, bundles, speech, tmp_path):
    reply = service.convert(SAMPLE.read_bytes(), model=V2_40, seed=3)
    np.save(tmp_path / "lark.npy", load_file(bundles[V2_40].folder / PRESET_EMBEDDINGS)["lark"])
    options = "--model", V2_40, "--voice", "lark.npy", "--seed", "3", "-o", "out.wav"
    subprocess.run([*MEANVC, "convert", SAMPLE, *options], cwd=tmp_path, check=True)
    assert reply.content == (tmp_path / "out.wav").read_bytes()
    assert len(read_path(tmp_path / "out.wav")) == len(speech)


def test_the_client_allows_for_the_models_delay(service):
    with LiveStream("lark", service.url, model=V2_40) as stream:
        stream.wait_ready()
        heard = []
        for _ in range(20):
            heard.append(any(stream.process(bytes(640))))
            time.sleep(0.1)
    assert (stream.delay_ms, heard) == (240, [False] * 12 + [True] * 8)


@slow
def test_bench_has_the_40_ms_models_targets(bundles):
    command = [*MEANVC, "bench", "--json", "--steps", "1", "--model", V2_40]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [target["target"] for target in report["targets"]] == [12, 4, 185]
    assert Bundle.find(report["model"]) == bundles[V2_40]
