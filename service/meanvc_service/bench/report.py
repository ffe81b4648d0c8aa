"""The engine against its ceiling and its baseline, measured in one run."""

import operator
from importlib.util import find_spec
from statistics import median

from pydantic import BaseModel
from rich.console import Console
from rich.table import Table

from meanvc_core.runtime.bundle import Manifest, Profile
from meanvc_core.runtime.engine import Engine
from meanvc_core.runtime.prepare import Model
from meanvc_service.bench.products import BareProducts
from meanvc_service.bench.steps import Step, engine_step, time_steps
from meanvc_service.catalogue import Catalogue
from meanvc_service.workers.costs import measured_capacity, processor

BATCHES = (1, 4, 16, 32, 64)


class Row(BaseModel):
    profile: str
    batch: int
    step_ms: float
    streams_per_core: float
    products_ms: float
    over_products: float  # the step's time over that of its bare matrix products
    eager_ms: float | None = None  # for one stream
    times_eager: float | None = None  # streams a core over the baseline's


class Target(BaseModel):
    name: str
    measured: float
    target: float
    met: bool


class Report(BaseModel):
    model: str
    processor: str
    cores: float
    workers: int
    rows: list[Row]
    targets: list[Target]
    streams: dict[str, int]  # that this machine should be given, by profile, at 16 kHz


def measure(model: Model, steps: int) -> Report:
    engine, rows = Engine(model, max(BATCHES)), []
    for profile in model.manifest.profiles:
        products, baselines = BareProducts(model, profile), _baselines(model, profile)
        for batch in BATCHES:
            with engine_step(engine, profile, batch) as step:
                times = time_steps([step, products.step(batch), *baselines], steps)
            rows.append(_row(profile, batch, *(1000 * median(taken) for taken in times)))
    capacity = measured_capacity(Catalogue.open([str(model.bundle.folder)], model.cache))
    streams = {kind.profile: capacity.streams_of(kind) for kind in capacity.engine_costs}
    return Report(
        model=model.name,
        processor=processor(),
        cores=capacity.cores,
        workers=capacity.workers,
        rows=rows,
        targets=_targets(rows, model.manifest),
        streams=streams,
    )


def show(report: Report) -> None:
    table = Table(title=f"{report.model} on one core of {report.processor}", box=None)
    headings = (
        "Batch",
        "Step ms",
        "Streams",
        "Products ms",
        "Over products",
        "Eager ms",
        "Times eager",
    )
    table.add_column("Profile")
    for heading in headings:
        table.add_column(heading.replace(" ", "\n"), justify="right")
    for row in report.rows:
        table.add_row(*("-" if value is None else str(value) for _, value in row))
    console = Console(highlight=False)
    console.print(table)
    console.print()
    for target in report.targets:
        verdict = "met" if target.met else "MISSED"
        console.print(f"{target.name}: {target.measured} (target {target.target:g}, {verdict})")
    if report.rows[0].eager_ms is None:
        console.print("Install the torch extra to measure the eager baseline too.", markup=False)
    advice = " or ".join(f"{count} {name}" for name, count in report.streams.items())
    basis = f"cores: {report.cores:g}, workers: {report.workers}"
    console.print(f"\nGive this machine {advice} streams ({basis}).")


def _targets(rows: list[Row], manifest: Manifest) -> list[Target]:
    """For the default profile, whose rows come first."""
    alone, batched = rows[0], rows[BATCHES.index(32)]
    ratios = [
        ("Batch 32 over its bare products", batched.over_products, operator.le, 2),
        ("Batch 32, times eager's streams", batched.times_eager, operator.ge, 30),
        ("Batch 1, times quicker than eager", alone.times_eager, operator.ge, 5),
    ]
    if flow := manifest.flow:
        has_targets = (flow.generation, flow.chunk_frames, flow.steps) == (2, 4, 2)
        ratios = has_targets * [
            ("Batch 32, times eager's streams", batched.times_eager, operator.ge, 12),
            ("Batch 1, times quicker than eager", alone.times_eager, operator.ge, 4),
            ("Delay in ms, before compute", manifest.profile().delay_ms, operator.le, 185),
        ]
    return [
        Target(name=name, measured=ratio, target=target, met=meets(ratio, target))
        for name, ratio, meets, target in ratios
        if ratio
    ]


def _baselines(model: Model, profile: Profile) -> list[Step]:
    if not find_spec("torch"):
        return []
    from meanvc_service.bench.eager import eager_step

    return [eager_step(model.bundle, profile)]


def _row(
    profile: Profile, batch: int, step_ms: float, products_ms: float, eager_ms: float | None = None
) -> Row:
    return Row(
        profile=profile.name,
        batch=batch,
        step_ms=round(step_ms, 2),
        streams_per_core=round(batch * profile.chunk_ms / step_ms, 1),
        products_ms=round(products_ms, 2),
        over_products=round(step_ms / products_ms, 2),
        eager_ms=eager_ms and round(eager_ms, 2),
        times_eager=eager_ms and round(batch * eager_ms / step_ms, 1),
    )
