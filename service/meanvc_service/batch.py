"""Converts files on disk, with a progress bar."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import Progress, TaskID

from meanvc_core.audio.reading import find_audio, open_recording
from meanvc_core.audio.writing import FORMATS, FileFormat, write_like
from meanvc_core.errors import BadRequestError, MeanVCError
from meanvc_core.files import replacing
from meanvc_core.offline import OfflineConverter
from meanvc_core.references import reference_for
from meanvc_core.runtime.prepare import Model
from meanvc_core.units import SAMPLE_RATE, Samples
from meanvc_service.messages import Conversion
from meanvc_service.workers.capacity import usable_cores


class Task(NamedTuple):
    source: Path
    output: Path
    format: FileFormat


def plan(source: Path, output: Path, voice: Path) -> list[Task]:
    """What to write where. No recording is overwritten by its own or another's conversion."""
    recordings = find_audio(source) if source.is_dir() else [source]
    if source.is_dir():
        tasks = _mirrored(recordings, source, output)
    elif output.is_dir() or not output.suffix:
        tasks = _mirrored(recordings, source.parent, output)
    else:
        tasks = [Task(source, output, _format_of(output))]
    precious = {_identity(path) for path in [*recordings, voice] if path.is_file()}
    for task in tasks:
        if task.output.exists() and _identity(task.output) in precious:
            raise BadRequestError(f"{task.output} is one of the inputs. Choose another output.")
    return tasks


def _mirrored(recordings: list[Path], source: Path, output: Path) -> list[Task]:
    stems = [path.with_suffix("") for path in recordings]
    uses = Counter(stems + recordings)
    # Where dropping the ending would give two recordings one name, it stays.
    names = [path if uses[stem] > 1 else stem for path, stem in zip(recordings, stems, strict=True)]
    return [
        Task(path, output / f"{name.relative_to(source)}.wav", "wav")
        for path, name in zip(recordings, names, strict=True)
    ]


def _format_of(output: Path) -> FileFormat:
    for file_format in FORMATS:
        if output.suffix.lower() == f".{file_format}":
            return file_format
    raise BadRequestError(f"{output} must end in one of: .{', .'.join(FORMATS)}.")


def _identity(path: Path) -> tuple[int, int]:
    """The same through links, and on a file system that ignores case."""
    status = path.stat()
    return status.st_dev, status.st_ino


def convert_all(tasks: list[Task], model: Model, conversion: Conversion) -> bool:
    """A file that fails is reported and the others go on. True if none did."""
    model.manifest.check_pitch(conversion.pitch)
    reference = reference_for(conversion.voice, model.bundle)
    cores = max(math.floor(usable_cores()), 1)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with (
        ThreadPoolExecutor(cores) as files,
        OfflineConverter(model, model.manifest.profile(conversion.profile), cores) as converter,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        bar = progress.add_task("Converting", total=len(tasks))
        timbre = converter.enrol(reference)

        def convert(task: Task) -> bool:
            name = str(task.source)
            try:
                with task.source.open("rb") as file, open_recording(file, name) as source:
                    blocks = converter.convert(source, timbre, conversion.pitch, conversion.seed)
                    with closing(blocks), replacing(task.output) as output:
                        shown = _advancing(progress, bar, blocks, source.stated_seconds)
                        write_like(source, shown, output, task.format)
            except (MeanVCError, OSError) as error:
                console.print(f"Error: {error}")
                return False
            return True

        written = sum(files.map(convert, tasks))
    if written:
        where = tasks[0].output if len(tasks) == 1 else f"{written} of {len(tasks)} files"
        console.print(f"Wrote {where}")
    return written == len(tasks)


def _advancing(
    progress: Progress, bar: TaskID, blocks: Iterable[Samples], seconds: float
) -> Iterator[Samples]:
    """Move the bar on by one over the course of a file, even if its stated length is wrong."""
    left = 1.0
    for block in blocks:
        share = min(len(block) / SAMPLE_RATE / seconds, left) if seconds else 0
        progress.advance(bar, share)
        left -= share
        yield block
    progress.advance(bar, left)
