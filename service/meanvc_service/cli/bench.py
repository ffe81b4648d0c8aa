"""`meanvc bench`."""

from typing import Annotated

from typer import Option

from meanvc_core.runtime.bundle import DEFAULT_NAME, Bundle
from meanvc_service.cli.options import ModelChoice


def bench(
    json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    steps: Annotated[int, Option(min=1, help="Steps to time for each figure.")] = 200,
    model: ModelChoice = DEFAULT_NAME,
) -> None:
    """Time the engine on one core, beside its bare matrix products and eager PyTorch."""
    from meanvc_core.runtime.prepare import Model
    from meanvc_service.bench.report import measure, show

    report = measure(Model(Bundle.find(model)), steps)
    if json:
        print(report.model_dump_json(indent=2))
    else:
        show(report)
