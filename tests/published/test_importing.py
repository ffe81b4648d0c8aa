"""What an import refuses, and the download before it."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from meanvc_core.errors import BadRequestError, CheckpointError
from meanvc_core.nn.meanflow.conformer import Conformer
from meanvc_core.nn.meanflow.frc import FrcDecoder
from meanvc_core.nn.meanflow.utte import Utte
from meanvc_core.published import importing, layouts
from meanvc_core.published.checkpoint import Checkpoint, load_script
from meanvc_core.published.download import download
from meanvc_core.published.importing import Options, import_release
from meanvc_core.published.releases import File, release_named, sha256
from tests.harness import MEANVC
from tests.published import originals
from tests.published.stand_ins import filled, save_script, write_files

RELEASE = release_named("meanvc2-40ms")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(RELEASE, tmp_path_factory.mktemp("files"), encoder_layers=1)


@pytest.fixture
def refusal(files, tmp_path):
    def refusal(trust=True, name=None, **changed):
        options = Options(name=name, output=tmp_path / "bundle", trust_torchscript=trust)
        with pytest.raises((CheckpointError, BadRequestError)) as raised:
            import_release(RELEASE, files._replace(**changed), options, print)
        assert not (tmp_path / "bundle" / "manifest.json").exists()
        return str(raised.value)

    return refusal


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"proj_out.bias": None}, "lacks the tensor proj_out.bias"),
        ({"gtm.k_prior": torch.zeros(31, 256)}, "gtm.k_prior has shape [31, 256], not [32, 256]"),
        ({"cache_embed.bias": torch.zeros(512)}, "no place for: cache_embed.bias"),
        ({"proj_out.bias": torch.full([80], torch.nan)}, "proj_out.bias is not all finite"),
    ],
)
def test_a_wrong_tensor_is_named(files, refusal, tmp_path, change, named):
    tensors = {name: x for name, x in (load_file(files.decoder) | change).items() if x is not None}
    save_file(tensors, path := tmp_path / "tuned.safetensors")
    assert named in (message := refusal(decoder=path))
    assert "tuned.safetensors" in message


@pytest.mark.parametrize("part", ["decoder", "encoder", "vocoder"])
def test_a_cut_off_file_is_named(files, refusal, tmp_path, part):
    whole = getattr(files, part)
    (path := tmp_path / whole.name).write_bytes(whole.read_bytes()[:-100_000])
    assert f"{path} is cut off" in refusal(**{part: path})


def test_torchscript_of_unknown_digest_is_not_even_opened(refusal, monkeypatch):
    monkeypatch.setattr(importing, "load_script", pytest.fail)
    assert "--trust-torchscript" in refusal(trust=False)


class Runs:
    def __reduce__(self):
        return sys.exit, ()


def test_a_pickle_cannot_run_code(refusal, tmp_path):
    torch.save({"model_state_dict": Runs()}, path := tmp_path / "tuned.pt")
    assert "not a checkpoint" in refusal(decoder=path)


def test_a_training_checkpoint_gives_its_averaged_weights(files, tmp_path):
    tensors, decoder = load_file(files.decoder), FrcDecoder(4)
    averaged = {f"ema_model.{name}": x for name, x in tensors.items()}
    counters = {"initted": torch.tensor(True), "step": torch.tensor(9)}
    saved = {"model_state_dict": {}, "ema_model_state_dict": averaged | counters, "update": 9}
    torch.save(saved, tmp_path / "last.pt")
    layouts.read_decoder(Checkpoint.open(tmp_path / "last.pt"), decoder, Utte())
    assert torch.equal(decoder.head.weight, tensors["proj_out.weight"])


def test_an_original_that_computes_otherwise_is_refused(refusal, tmp_path):
    encoder, vocoder = filled(originals.WrappedRecogniser(1)), filled(originals.Vocos())
    encoder.m.encoder.after_norm.eps = vocoder.backbone.norm.eps = 0.1
    for part, original in (("encoder", encoder), ("vocoder", vocoder)):
        save_script(original, path := tmp_path / f"{part}.pt")
        assert f"The {part} does not match" in refusal(**{part: path})


def test_the_other_generations_encoder_is_refused(refusal, tmp_path):
    save_script(filled(originals.Recogniser(1, normalised=True)), path := tmp_path / "v1.pt")
    assert "do not run as meanvc2-40ms" in refusal(encoder=path)


def test_a_fine_tune_cannot_take_a_published_name(files, refusal, tmp_path):
    tensors = load_file(files.decoder) | {"proj_out.bias": torch.zeros(80)}
    save_file(tensors, path := tmp_path / "tuned.safetensors")
    assert "stands for other weights" in refusal(name="meanvc2-40ms", decoder=path)


def test_a_name_must_be_one_that_serve_can_take(refusal):
    assert "letters, digits" in refusal(name="a,b/c")


def test_only_the_published_encoder_may_hold_more_than_we_know_of(files):
    extra = {"encoder.extra": torch.zeros(1), "teacher.encoders.6.weight": torch.zeros(1)}
    tensors = Checkpoint.of_script(files.encoder, load_script(files.encoder), False).tensors | extra
    layouts.read_encoder(known := Checkpoint("file", tensors, published=True), Conformer(1, 2, 4))
    assert list(known.tensors) == ["encoder.extra"]
    unknown = Checkpoint("file", tensors)
    assert layouts.encoder_layer_count(unknown) == 1
    with pytest.raises(CheckpointError, match=r"no place for: encoder\.extra\.$"):
        layouts.read_encoder(unknown, Conformer(1, 2, 4))


def test_a_folder_of_other_things_is_not_replaced(refusal, tmp_path):
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle" / "thesis.txt").write_text("years of work")
    assert "holds thesis.txt" in refusal()


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    """Serves the stand-ins on loopback, at the pinned revision only."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            folder, _, name = self.path.rpartition("/")
            if folder != f"/{RELEASE.repository}/resolve/{RELEASE.revision}":
                self.send_error(404)
                return b""
            data = files.decoder.with_name(name).read_bytes()
            self.send_response(200)
            self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
            self.send_header("X-Repo-Commit", RELEASE.revision)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        server.shutdown()
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)


def test_a_download_is_checked_against_our_digest_or_else_the_hubs(files, hub):
    decoder, encoder, vocoder = (File(path.name, sha256(path)) for path in files)
    wanted = RELEASE._replace(decoder=decoder, encoder=encoder, vocoder=vocoder)
    release, fetched = download(wanted._replace(decoder=decoder._replace(sha256=None)))
    assert (release, list(map(sha256, fetched))) == (wanted, list(map(sha256, files)))
    with pytest.raises(CheckpointError, match=r"Cannot download .*/resolve/other/"):
        download(wanted._replace(revision="other"))


def test_pull_refuses_files_that_are_not_the_published_ones(hub):
    command = [*MEANVC, "models", "pull", "meanvc2-40ms"]
    result = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Error: meanvc2_40ms_40ms.safetensors came with SHA-256" in result.stderr
