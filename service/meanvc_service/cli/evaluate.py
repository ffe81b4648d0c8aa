"""`meanvc eval`."""

import json
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from meanvc_core.errors import BadRequestError
from meanvc_core.runtime.bundle import DEFAULT_NAME, Bundle
from meanvc_service.cli.options import ModelChoice, need_extra

if TYPE_CHECKING:
    from meanvc_core.evaluation.judges import Recogniser
    from meanvc_core.evaluation.pairs import Pair

# Their declared dependencies no longer install beside a current PyTorch, so no extra can list them.
UNLISTED_JUDGES = ("resemblyzer", "distillmos", "xls_r_sqa")


def evaluate(
    pairs: Annotated[
        Path,
        Argument(
            exists=True,
            dir_okay=False,
            help="A TSV file: source, reference, check, language, text.",
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="A new folder.")],
    model: ModelChoice = DEFAULT_NAME,
    profile: Annotated[str | None, Option(help="fast, the default, or relaxed.")] = None,
    judges: Annotated[
        Literal["all", "voice", "none"], Option(help="Those of the voice alone take seconds.")
    ] = "all",
    recogniser: Annotated[str, Option(help="A Whisper or CTC model.")] = "openai/whisper-small",
) -> None:
    """Convert a table of pairs with the serving engine, score it, and write a listening page."""
    from meanvc_core.audio.reading import read_path
    from meanvc_core.audio.writing import write_audio
    from meanvc_core.evaluation.page import converted_name, write_page
    from meanvc_core.evaluation.pairs import convert_pairs, read_pairs
    from meanvc_core.evaluation.scoring import Verdicts
    from meanvc_core.runtime.prepare import Model

    table, served = read_pairs(pairs), Model(Bundle.find(model))
    chosen = served.manifest.profile(profile)
    if judges != "none":
        _need_judges()
    if output.exists() and any(output.iterdir()):
        raise BadRequestError(f"{output} is not empty. Choose a new folder.")
    listener, waves = _recogniser_for(table, recogniser) if judges == "all" else None, []
    for index, wave in enumerate(convert_pairs(table, served, chosen)):
        output.mkdir(parents=True, exist_ok=True)
        with (path := output / converted_name(index)).open("wb") as file:
            write_audio(file, wave, "wav")
        waves.append(read_path(path))  # the judges hear the 16 bits that a caller would
    verdicts = Verdicts(table, waves)
    with redirect_stdout(sys.stderr):  # the judges chatter
        if judges != "none":
            verdicts.judge_voices()
        if listener:
            verdicts.judge_words(listener)
            verdicts.judge_sound()
        print(f"Listen at {write_page(output, f'{served.name}, {chosen.name}', verdicts)}")
    (output / "scores.json").write_text(report := json.dumps(verdicts.by_language(), indent=2))
    print(report)


def _recogniser_for(table: "list[Pair]", name: str) -> "Recogniser":
    """Loaded and checked before anything is converted."""
    from meanvc_core.audio.reading import read_path
    from meanvc_core.evaluation.judges import Recogniser

    recogniser = Recogniser(name)
    for source in {pair.source for pair in table}:
        read_path(source, recogniser.most_seconds)
    return recogniser


def _need_judges() -> None:
    need_extra("eval", "Judging")
    if not all(map(find_spec, UNLISTED_JUDGES)):
        raise BadRequestError(f"Judging needs: pip install --no-deps {' '.join(UNLISTED_JUDGES)}")
