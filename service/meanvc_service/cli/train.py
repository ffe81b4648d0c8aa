"""`meanvc train`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

from typer import Argument, Option, Typer

from meanvc_core.runtime.bundle import DEFAULT_NAME
from meanvc_core.training import config
from meanvc_core.units import SAMPLE_RATE
from meanvc_service.cli.options import ModelChoice, need_extra

if TYPE_CHECKING:
    import torch

    from meanvc_core.training.run import Config
    from meanvc_core.training.stage import Stage

app = Typer(help="Prepare speech, and train models on it.", no_args_is_help=True)

RunFile: TypeAlias = Annotated[
    Path, Argument(exists=True, dir_okay=False, help="The run, as TOML. The same again resumes it.")
]


@app.command()
def prepare(
    speakers: Annotated[
        Path, Argument(exists=True, file_okay=False, help="Holds a folder of audio a speaker.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="Folder of the new corpus.")],
) -> None:
    """Make a training corpus. Files that cannot be used are listed and skipped."""
    from meanvc_core.training.prepare import prepare

    index = prepare(speakers, output, _skipped)
    minutes = sum(recording.sample_count for recording in index) / SAMPLE_RATE / 60
    speaker_count = len({recording.speaker for recording in index})
    print(f"Wrote {output}: {minutes:.1f} minutes from {speaker_count} speakers")


@app.command()
def pretrain(run: RunFile) -> None:
    """Train the default architecture from nothing."""
    need_extra("torch", "Training")
    from meanvc_core.training.stages.pretrain import Pretrain

    _train(Pretrain, config.PretrainConfig.read(run))


@app.command()
def refine(run: RunFile) -> None:
    """Train a model further against critics, for likeness and clear words."""
    need_extra("torch", "Training")
    from meanvc_core.training.stages.refine import Refine

    _train(Refine, config.RefineConfig.read(run))


@app.command()
def flow(run: RunFile) -> None:
    """Train a decoder by mean flows."""
    need_extra("torch", "Training")
    from meanvc_core.training.stages.flow import MeanFlow

    _train(MeanFlow, config.FlowConfig.read(run))


@app.command()
def dapt(run: RunFile) -> None:
    """Train a mean-flow decoder further, against a discriminator made from it."""
    need_extra("torch", "Training")
    from meanvc_core.training.stages.dapt import Dapt

    _train(Dapt, config.DaptConfig.read(run))


@app.command()
def distil(run: RunFile) -> None:
    """Teach a one-step student that has a light content encoder."""
    need_extra("torch", "Training")
    from meanvc_core.training.stages.distil import Distil

    _train(Distil, config.DistilConfig.read(run))


@app.command()
def finetune(
    speech: Annotated[Path, Argument(exists=True, help="A recording of one person, or a folder.")],
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="Folder of the run.")],
    model: ModelChoice = DEFAULT_NAME,
    name: Annotated[str, Option(help="What streams choose the bundle by.")] = "custom",
    steps: Annotated[int, Option(min=1)] = 200,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Tune a model to one voice, from a few minutes of speech by someone who agrees to it."""
    need_extra("torch", "Training")
    from meanvc_core.training.stages.finetune import Finetune

    run = config.FinetuneConfig(
        speech=speech, output=output, model=model, name=name, steps=steps, seed=seed
    )
    _train(lambda run, device: Finetune(run, device, _skipped), run)


def _train(make_stage: "Callable[[Config, torch.device], Stage]", run: "Config") -> None:
    from rich.progress import Progress

    from meanvc_core.training.run import train

    with Progress(disable=not sys.stdout.isatty()) as progress:
        task = progress.add_task("Loading", total=1)
        for report in train(make_stage, run):
            progress.update(task, completed=report.done, description=f"Step {report.steps}")
            if report.written:
                print(f"Wrote {report.written} at step {report.steps}", flush=True)


def _skipped(reason: str) -> None:
    print(f"Skipped: {reason}", file=sys.stderr)
