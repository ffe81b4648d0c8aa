"""`meanvc train`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from meanvc_core.units import SAMPLE_RATE
from meanvc_service.cli.options import need_extra

app = Typer(help="Prepare speech, and train the model on it.", no_args_is_help=True)

LOSSES_FILE = "losses.jsonl"


@app.command()
def prepare(
    speakers: Annotated[
        Path, Argument(exists=True, file_okay=False, help="Holds a folder of audio a speaker.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="Folder of the new corpus.")],
) -> None:
    """Make a training corpus. Files that cannot be used are listed and skipped."""
    from meanvc_core.training.prepare import prepare

    index = prepare(speakers, output, lambda reason: print(f"Skipped: {reason}", file=sys.stderr))
    minutes = sum(recording.sample_count for recording in index) / SAMPLE_RATE / 60
    speaker_count = len({recording.speaker for recording in index})
    print(f"Wrote {output}: {minutes:.1f} minutes from {speaker_count} speakers")


@app.command()
def refine(
    run: Annotated[Path, Argument(exists=True, dir_okay=False, help="The run, as a TOML file.")],
) -> None:
    """Train a model further, for likeness and clear words. Needs the torch extra."""
    need_extra("torch", "Training")
    from rich.progress import Progress

    from meanvc_core.training.config import RefineConfig
    from meanvc_core.training.refine import refine

    config = RefineConfig.read(run)
    with Progress() as progress:
        task = progress.add_task("Loading", total=1)
        for report in refine(config):
            progress.update(task, completed=report.done, description=f"Step {report.steps}")
            with (config.output / LOSSES_FILE).open("a") as losses:
                print(json.dumps({"step": report.steps, **report.losses}), file=losses)
            if report.checkpoint:
                print(f"Wrote {report.checkpoint}")
