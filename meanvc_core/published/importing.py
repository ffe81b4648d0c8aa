"""From a release's files, or a fine-tune's, to a bundle that has checked itself."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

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

Say: TypeAlias = Callable[[str], None]

COMPARED_SAMPLES = 3 * SAMPLE_RATE
STREAMED_SAMPLES = 13 * SAMPLE_RATE  # past where the encoder's offset stops rising
# The conformance vectors' random weights start so. They make noise, and must not pass for a model.
STAND_IN_HEAD_BIAS = (0.17633939, -0.05163098, 0.09841549)


@dataclass(frozen=True, kw_only=True)
class Options:
    name: str | None = None
    steps: int = 2
    vocoder_future: int = 0  # frames, for the profile `fast`
    speaker_encoder: Path | None = None
    speech: Sequence[Samples] = ()  # to set int8 ranges by. By default, the presets' references
    output: Path | None = None
    trust_torchscript: bool = False

    @property
    def vocoder_futures(self) -> dict[str, int]:
        return {"fast": self.vocoder_future, "relaxed": REACH_FRAMES}


def import_release(release: Release, files: Files, options: Options, say: Say) -> bundle.Bundle:
    """Nothing is written to the output folder unless every check passes."""
    say("Reading the checkpoints")
    unchanged = [_is_published(*pair) for pair in zip(release.files, files, strict=True)]
    model = _read(release, files, unchanged, options, say)
    manifest = _manifest(release, model, options, all(unchanged))
    output = options.output or bundle.models_folder() / manifest.name
    with bundle.replacing_bundle(output) as folder:
        manifest.write(folder)
        voices = _preset_voices(model, options.speaker_encoder, folder, say)
        _write_checked_graphs(model, voices, options, folder, say)
    return bundle.Bundle.open(output)


def _is_published(file: File, path: Path) -> bool:
    digest = sha256(path)
    if digest != file.sha256:
        for other in RELEASES:
            if any(digest == each.sha256 for each in other.files):
                raise CheckpointError(f"{path} belongs to {other.name}. This needs {file.name}.")
    return digest == file.sha256


def _read(
    release: Release, files: Files, unchanged: list[bool], options: Options, say: Say
) -> Cascade:
    """The model, once its encoder and vocoder have been run beside the originals."""
    scripts, tensors = [], []
    for path, published in zip(files[1:], unchanged[1:], strict=True):
        if not published and not options.trust_torchscript:
            raise CheckpointError(
                f"{path} is TorchScript, which holds code, and it is not the published file: it is "
                "cut off, or someone has changed it. If you trust it, pass --trust-torchscript."
            )
        scripts.append(load_script(path))
        tensors.append(Checkpoint.of_script(path, scripts[-1], published))
    layers = (
        release.flow.encoder_layers if unchanged[1] else layouts.encoder_layer_count(tensors[0])
    )
    flow = release.flow.model_copy(update={"steps": options.steps, "encoder_layers": layers})
    model = Cascade(flow).eval()
    layouts.read_decoder(Checkpoint.open(files.decoder), model.decoder, model.timbre)
    layouts.read_encoder(tensors[0], model.encoder)
    layouts.read_vocoder(tensors[1], model.vocoder)
    speech = read_path(SAMPLE)[:COMPARED_SAMPLES]
    comparisons = checks.check_encoder, checks.check_vocoder
    for check, script, file in zip(comparisons, scripts, tensors, strict=True):
        try:
            finding = check(model, script, speech)
        except (RuntimeError, AttributeError, torch.jit.Error) as error:
            *_, cause = str(error).strip().splitlines()
            raise CheckpointError(f"The files do not run as {release.name}: {cause}") from error
        without = f", without {', '.join(file.tensors)}" if file.tensors else ""
        say(f"Our {finding.part} matches the original{without}: {finding.figure}")
    return model


def _manifest(
    release: Release, model: Cascade, options: Options, unchanged: bool
) -> bundle.Manifest:
    speaker = sha256(options.speaker_encoder) if options.speaker_encoder else None
    unchanged = unchanged and speaker in (None, SPEAKER_SHA256)
    weights: Literal["published", "custom", "stand-in"] = "published" if unchanged else "custom"
    name = options.name or (release.name if unchanged else f"custom-{release.name}")
    if torch.allclose(model.decoder.head.bias[:3], torch.tensor(STAND_IN_HEAD_BIAS)):
        weights, name = "stand-in", f"stand-in-{options.name or release.name}"
    taken = {bundle.DEFAULT_NAME, *(r.name for r in RELEASES)} - {release.name * unchanged}
    if name in taken:
        raise BadRequestError(f"The name {name} stands for other weights. Choose another.")
    if not re.fullmatch(bundle.NAME_PATTERN, name):
        raise BadRequestError("A name has up to 64 letters, digits, dots, dashes and underscores.")
    return bundle.Manifest(
        name=name,
        profiles=export.profiles(model.flow, options.vocoder_futures),
        flow=model.flow,
        weights=weights,
        speaker_encoder_sha256=speaker,
    )


def _write_checked_graphs(
    model: Cascade, voices: list[Voice], options: Options, folder: Path, say: Say
) -> None:
    say("Tracing graphs, and measuring ranges for int8")
    export.write_graphs(model, voices[0], options.vocoder_futures, folder)
    clips = options.speech or [preset.reference() for preset in presets().values()]
    ranges = export.input_ranges(model, clips, voices[0])
    speech = np.resize(read_path(SAMPLE), STREAMED_SAMPLES)

    def keep_in_fp32(*parts: str) -> None:
        for name in [name for name in ranges if name.startswith(parts)]:
            del ranges[name]
        (folder / bundle.RANGES).write_bytes(safetensors.torch.save(ranges))

    def check() -> tuple[checks.Finding, list[checks.Finding]]:
        exact = Model(bundle.Bundle.open(folder), "fp32", cache=folder.with_name("cache"))
        return checks.check_graphs(model, exact, voices[-1], options.vocoder_future, speech)

    keep_in_fp32()
    same, findings = check()
    say(f"The graphs match PyTorch: {same.figure}")
    if not (encoder := findings[0]).passed:  # its first layers lose the most
        say(f"The whole encoder in int8: {encoder.figure}, so its subsampler stays in fp32")
        keep_in_fp32("encoder.subsampler.")
        _, findings = check()
    for part, passed, figure in findings:
        say(f"The {part} in int8: {figure}{'' if passed else ', so it stays in fp32'}")
    keep_in_fp32(*(f"{finding.part}." for finding in findings if not finding.passed))


@torch.no_grad()
def _preset_voices(model: Cascade, checkpoint: Path | None, folder: Path, say: Say) -> list[Voice]:
    """With a speaker encoder, the bundle keeps their embeddings. Without, those are made up."""
    references = {name: preset.reference() for name, preset in presets().items()}
    if checkpoint:
        from meanvc_core.published.speaker import embed, read_speaker_encoder  # slow to import

        say(f"Embedding the presets with {checkpoint.name}")
        encoder = read_speaker_encoder(Checkpoint.open(checkpoint))
        embeddings = {name: embed(encoder, samples) for name, samples in references.items()}
        (folder / bundle.PRESET_EMBEDDINGS).write_bytes(safetensors.numpy.save(embeddings))
        (folder / bundle.SPEAKER_ENCODER).symlink_to(checkpoint.resolve())
    else:
        random = np.random.default_rng(0)
        embeddings = {k: random.standard_normal(EMBEDDING_WIDTH, np.float32) for k in references}
    return [model.voice_of(samples, embeddings[name]) for name, samples in references.items()]
