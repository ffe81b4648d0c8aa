"""From a release's files, or a fine-tune's, to a bundle that has checked itself."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from meanvc_core.audio.reading import read_path
from meanvc_core.errors import BadRequestError, CheckpointError
from meanvc_core.nn.meanflow import export
from meanvc_core.nn.meanflow.cascade import Cascade, Voice
from meanvc_core.nn.meanflow.vocos import REACH_FRAMES
from meanvc_core.presets import SAMPLE, presets
from meanvc_core.published import checks, layouts
from meanvc_core.published.checkpoint import Checkpoint, load_script
from meanvc_core.published.releases import RELEASES, SPEAKER_SHA256, File, Files, Release, sha256
from meanvc_core.runtime import bundle
from meanvc_core.runtime.prepare import Model
from meanvc_core.units import EMBEDDING_WIDTH, SAMPLE_RATE, Samples

CHECKED_SAMPLES = 3 * SAMPLE_RATE
# The conformance vectors' random weights start so. They make noise, and must not pass for a model.
STAND_IN_HEAD_BIAS = (0.17633939, -0.05163098, 0.09841549)


@dataclass(frozen=True)
class Options:
    name: str | None = None
    steps: int = 2
    vocoder_future: int = 0  # frames, for the profile `fast`
    speaker_encoder: Path | None = None
    speech: Sequence[Samples] = ()  # to set int8 ranges by. By default, the presets' references
    output: Path | None = None
    trust_torchscript: bool = False


def import_release(
    release: Release, files: Files, options: Options, say: Callable[[str], None]
) -> bundle.Bundle:
    """Nothing is written to the output folder unless every check passes."""
    say("Reading the checkpoints")
    unchanged = [_is_published(*pair) for pair in zip(release.files, files, strict=True)]
    for path, known in zip(files[1:], unchanged[1:], strict=True):
        if not known and not options.trust_torchscript:
            raise CheckpointError(
                f"{path} is TorchScript, which holds code, and it is not the published file: it is "
                "cut off, or someone has changed it. If you trust it, pass --trust-torchscript."
            )
    encoder, vocoder = load_script(files.encoder), load_script(files.vocoder)
    model = _read(release, files, encoder, vocoder, options.steps)
    futures = {"fast": options.vocoder_future, "relaxed": REACH_FRAMES}
    manifest = _manifest(release, model, futures, options.name, all(unchanged))
    output = _free_folder(options.output or bundle.models_folder() / manifest.name)

    speech = read_path(SAMPLE)[:CHECKED_SAMPLES]
    for check, original in ((checks.check_encoder, encoder), (checks.check_vocoder, vocoder)):
        try:
            finding = check(model, original, speech)
        except (RuntimeError, AttributeError, torch.jit.Error) as error:
            *_, cause = str(error).strip().splitlines()
            raise CheckpointError(f"The files do not run as {release.name}: {cause}") from error
        say(f"Our {finding.part} matches the original: {finding.figure}")
    with tempfile.TemporaryDirectory(prefix=".", dir=output.parent) as scratch:
        (folder := Path(scratch, "bundle")).mkdir()
        manifest.write(folder)
        voices = _preset_voices(model, options.speaker_encoder, folder, say)
        say("Tracing graphs, and measuring ranges for int8")
        export.write_graphs(model, voices[0], futures, folder)
        clips = options.speech or [preset.reference() for preset in presets().values()]
        ranges = export.input_ranges(model, clips, voices, bool(options.speaker_encoder))
        (folder / bundle.RANGES).write_bytes(safetensors.torch.save(ranges))

        draft = bundle.Bundle.open(folder)
        exact = Model(draft, "fp32", cache=Path(scratch, "cache"))
        same, findings = checks.check_graphs(model, exact, voices[0], futures["fast"], speech)
        say(f"The graphs match PyTorch: {same.figure}")
        for part, passed, figure in findings:
            say(f"The {part} in int8: {figure}{'' if passed else ', so it stays in fp32'}")
            ranges = {k: x for k, x in ranges.items() if passed or not k.startswith(f"{part}.")}
        (folder / bundle.RANGES).write_bytes(safetensors.torch.save(ranges))
        if output.exists():
            output.rename(Path(scratch, "replaced"))
        shutil.move(folder, output)
    return bundle.Bundle.open(output)


def _is_published(file: File, path: Path) -> bool:
    digest = sha256(path)
    if digest != file.sha256:
        for other in RELEASES:
            if any(digest == each.sha256 for each in other.files):
                raise CheckpointError(f"{path} belongs to {other.name}. This needs {file.name}.")
    return digest == file.sha256


def _read(release: Release, files: Files, encoder: Any, vocoder: Any, steps: int) -> Cascade:
    encoder_file = Checkpoint.of_script(files.encoder, encoder)
    shape = {"steps": steps, "encoder_layers": layouts.encoder_layer_count(encoder_file)}
    model = Cascade(release.flow.model_copy(update=shape)).eval()
    layouts.read_decoder(Checkpoint.open(files.decoder), model.decoder, model.timbre)
    layouts.read_encoder(encoder_file, model.encoder)
    layouts.read_vocoder(Checkpoint.of_script(files.vocoder, vocoder), model.vocoder)
    return model


def _manifest(
    release: Release, model: Cascade, futures: dict[str, int], name: str | None, unchanged: bool
) -> bundle.Manifest:
    weights: Literal["published", "custom", "stand-in"] = "published" if unchanged else "custom"
    if torch.allclose(model.decoder.head.bias[:3], torch.tensor(STAND_IN_HEAD_BIAS)):
        weights, name = "stand-in", f"stand-in-{name or release.name}"
    name = name or (release.name if unchanged else f"custom-{release.name}")
    if name == bundle.DEFAULT_NAME or (not unchanged and name in [r.name for r in RELEASES]):
        raise BadRequestError(f"The name {name} stands for other weights. Choose another.")
    profiles = export.profiles(model.flow, futures)
    return bundle.Manifest(name=name, profiles=profiles, flow=model.flow, weights=weights)


def _free_folder(folder: Path) -> Path:
    """An earlier bundle may be replaced, and nothing else."""
    if folder.exists() and (strangers := [p for p in folder.iterdir() if not _of_bundle(p)]):
        raise BadRequestError(f"{folder} holds {strangers[0].name}. Choose an empty folder.")
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


def _of_bundle(path: Path) -> bool:
    names = bundle.MANIFEST, bundle.WEIGHTS, bundle.RANGES, bundle.PRESET_EMBEDDINGS
    ours = path.name in names or path.suffix == ".onnx" or path.is_symlink()
    return ours and path.with_name(bundle.MANIFEST).exists()


@torch.no_grad()
def _preset_voices(
    model: Cascade, checkpoint: Path | None, folder: Path, say: Callable[[str], None]
) -> list[Voice]:
    """With a speaker encoder, the bundle keeps their embeddings. Without, those are made up."""
    references = {name: preset.reference() for name, preset in presets().items()}
    if checkpoint:
        from meanvc_core.published.speaker import embed, read_speaker_encoder  # slow to import

        origin = "published" if sha256(checkpoint) == SPEAKER_SHA256 else "not the published file"
        say(f"Embedding the presets with {checkpoint.name} ({origin})")
        encoder = read_speaker_encoder(Checkpoint.open(checkpoint))
        embeddings = {name: embed(encoder, samples) for name, samples in references.items()}
        (folder / bundle.PRESET_EMBEDDINGS).write_bytes(safetensors.numpy.save(embeddings))
        (folder / bundle.SPEAKER_ENCODER).symlink_to(checkpoint.resolve())
    else:
        random = np.random.default_rng(0)
        embeddings = {k: random.standard_normal(EMBEDDING_WIDTH, np.float32) for k in references}
    return [model.voice_of(samples, embeddings[name]) for name, samples in references.items()]
