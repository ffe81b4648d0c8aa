"""`meanvc models`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

from typer import Argument, Option, Typer

from meanvc_core.errors import BadRequestError
from meanvc_core.published.releases import RELEASES, Files, release_named
from meanvc_core.runtime.bundle import DEFAULT_NAME, Bundle, installed_models, models_folder
from meanvc_core.units import Samples
from meanvc_service.cli.options import ModelChoice, need_extra

if TYPE_CHECKING:
    from meanvc_core.published.importing import Options

app = Typer(help="Get, make and prepare model bundles.", no_args_is_help=True)

CALIBRATION_CLIPS = 60
SPEECH_HELP = "Varied speech, to calibrate the model by."

Published: TypeAlias = Annotated[str, Argument(help=", ".join(each.name for each in RELEASES))]
Checkpoint: TypeAlias = Annotated[
    Path | None, Option(exists=True, dir_okay=False, help="In place of the one in the folder.")
]
SpeakerEncoder: TypeAlias = Annotated[
    Path | None,
    Option(
        exists=True,
        dir_okay=False,
        help="wavlm_large_finetune.pth, from Microsoft's UniSpeech (CC BY-SA 3.0). Without it, "
        "each voice needs a ready embedding.",
    ),
]
Steps: TypeAlias = Annotated[int, Option(min=1, max=8, help="Evaluations of the decoder a chunk.")]
VocoderFuture: TypeAlias = Annotated[
    int, Option(min=0, max=27, help="Frames of 10 ms that the vocoder waits for in profile fast.")
]
Speech: TypeAlias = Annotated[Path | None, Option(exists=True, file_okay=False, help=SPEECH_HELP)]
Name: TypeAlias = Annotated[str | None, Option(help="What streams choose it by.")]
Output: TypeAlias = Annotated[
    Path | None,
    Option(
        "--output", "-o", file_okay=False, help="Folder of the bundle.", show_default="by its name"
    ),
]


@app.command("list")
def list_models() -> None:
    """Show the installed models, with the delay of each profile."""
    for model in installed_models(models_folder()):
        bundle = Bundle.find(model)
        delays = ", ".join(f"{p.name} {p.delay_ms:g} ms" for p in bundle.manifest.profiles)
        print(f"{model}\t{delays}\t{bundle.folder}")


@app.command()
def pull(
    model: Published,
    speaker_encoder: SpeakerEncoder = None,
    steps: Steps = 2,
    vocoder_future: VocoderFuture = 0,
    speech: Speech = None,
    name: Name = None,
    output: Output = None,
) -> None:
    """Download a published model from its authors, and make a bundle of it."""
    release = release_named(model)
    need_extra("published", "Pulling a model")
    from meanvc_core.published.download import download
    from meanvc_core.published.importing import Options, import_release

    options = Options(
        name=name,
        steps=steps,
        vocoder_future=vocoder_future,
        speaker_encoder=speaker_encoder,
        speech=_clips(speech),
        output=output,
    )
    _announce(import_release(*download(release), options, print), options)


@app.command("import")
def import_files(
    model: Published,
    folder: Annotated[
        Path, Argument(exists=True, file_okay=False, help="Holds the files, as they are published.")
    ],
    decoder: Checkpoint = None,
    encoder: Checkpoint = None,
    vocoder: Checkpoint = None,
    speaker_encoder: SpeakerEncoder = None,
    trust_torchscript: Annotated[
        bool, Option("--trust-torchscript", help="Run an encoder or vocoder of unknown digest.")
    ] = False,
    steps: Steps = 2,
    vocoder_future: VocoderFuture = 0,
    speech: Speech = None,
    name: Name = None,
    output: Output = None,
) -> None:
    """Make a bundle of a published model's files on disk, or of a fine-tune of it."""
    release = release_named(model)
    chosen = zip((decoder, encoder, vocoder), release.files, strict=True)
    files = Files(*(path or folder / file.name for path, file in chosen))
    if missing := [path.name for path in files if not path.is_file()]:
        raise BadRequestError(f"{folder} lacks {' and '.join(missing)}.")
    need_extra("published", "Importing a model")
    from meanvc_core.published.importing import Options, import_release

    options = Options(
        name=name,
        steps=steps,
        vocoder_future=vocoder_future,
        speaker_encoder=speaker_encoder,
        speech=_clips(speech),
        output=output,
        trust_torchscript=trust_torchscript,
    )
    _announce(import_release(release, files, options, print), options)


@app.command()
def embed(
    recording: Annotated[Path, Argument(exists=True, dir_okay=False, help="One person's speech.")],
    speaker_encoder: Annotated[
        Path, Option(exists=True, dir_okay=False, help="wavlm_large_finetune.pth.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="A .npy file.")],
) -> None:
    """Make a speaker embedding, to enrol with on a host that has no speaker encoder."""
    if output.suffix != ".npy":
        raise BadRequestError(f"{output} must end in .npy.")
    need_extra("published", "Embedding")
    import anyio
    import numpy as np

    from meanvc_core.published.embedding import embed_in_process
    from meanvc_core.references import judged_recording

    np.save(output, anyio.run(embed_in_process, speaker_encoder, judged_recording(recording)))
    print(f"Wrote {output}")


@app.command()
def prepare(model: ModelChoice = DEFAULT_NAME) -> None:
    """Quantise a bundle now, so that its first use is quick."""
    from meanvc_core.runtime.prepare import Model

    print(Model(Bundle.find(model)).prepare())


@app.command()
def export(
    weights: Annotated[
        list[Path], Argument(exists=True, dir_okay=False, help="Safetensors files, to be averaged.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="Folder of the new bundle.")],
    speech: Annotated[Path, Option(exists=True, file_okay=False, help=SPEECH_HELP)],
    name: str = "custom",
) -> None:
    """Make a bundle from weights of the default architecture. Needs the torch extra."""
    need_extra("torch", "Exporting")
    from meanvc_core.nn.export import export_bundle
    from meanvc_core.nn.model import VoiceConverter
    from meanvc_core.nn.weights import average_into

    model, *others = map(VoiceConverter.load, weights)
    average_into(model, others)
    export_bundle(model, name, _clips(speech), output)
    print(f"Wrote {output}")


def _clips(folder: Path | None) -> list[Samples]:
    from meanvc_core.audio.reading import find_audio, read_path

    paths = find_audio(folder) if folder else []
    return [read_path(path) for path in paths[:: max(len(paths) // CALIBRATION_CLIPS, 1)]]


def _announce(bundle: Bundle, options: "Options") -> None:
    print(f"Wrote {bundle.folder}")
    if bundle.manifest.weights == "stand-in":
        print("These are random stand-in weights: they are good for timing, and make noise.")
    if not bundle.speaker_encoder:
        print("With no --speaker-encoder it has no presets, and each voice needs an embedding.")
    print(f"Serve it with: meanvc serve --model {options.output or bundle.manifest.name}")
