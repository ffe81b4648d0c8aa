"""`meanvc convert` and `meanvc sample`."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from meanvc_core.errors import BadRequestError
from meanvc_core.runtime.bundle import DEFAULT_NAME, Bundle
from meanvc_core.runtime.pitch import MAX_SHIFT_SEMITONES
from meanvc_service.cli.options import ModelChoice


def convert(
    source: Annotated[Path, Argument(exists=True, help="An audio file, or a folder of them.")],
    voice: Annotated[str, Option(help="A preset, a recording of the voice, or a .npy embedding.")],
    output: Annotated[
        Path, Option("--output", "-o", help="A file, whose ending sets the format, or a folder.")
    ],
    profile: Annotated[str | None, Option(help="fast, the default, or relaxed.")] = None,
    pitch: Annotated[
        float,
        Option(min=-MAX_SHIFT_SEMITONES, max=MAX_SHIFT_SEMITONES, help="Semitones up or down."),
    ] = 0,
    seed: Annotated[int | None, Option(min=0, help="Makes the output repeatable.")] = None,
    model: ModelChoice = DEFAULT_NAME,
) -> None:
    """Convert a file or a folder. No server is needed."""
    from meanvc_core.runtime.prepare import Model
    from meanvc_service.batch import convert_all, plan
    from meanvc_service.messages import Conversion

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files are removed
    conversion = Conversion(voice=voice, profile=profile, pitch=pitch, seed=seed)
    if not convert_all(plan(source, output, Path(voice)), Model(Bundle.find(model)), conversion):
        raise Exit(1)


def sample(output: Annotated[Path, Option("--output", "-o")] = Path("sample.wav")) -> None:
    """Write a short clip of synthetic speech to try things on: 16 kHz, 16-bit mono WAV."""
    from meanvc_core.presets import SAMPLE

    if output.exists() and output.read_bytes() != SAMPLE.read_bytes():
        raise BadRequestError(f"{output} is another file. Choose a name with -o.")
    output.write_bytes(SAMPLE.read_bytes())
    print(f"Wrote {output}")
