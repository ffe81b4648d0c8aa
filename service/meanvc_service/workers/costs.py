"""Measures what a stream of each profile costs on this processor, once."""

import hashlib
import multiprocessing
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from meanvc_core.runtime.prepare import Model
from meanvc_core.units import SAMPLE_RATE
from meanvc_service.catalogue import Catalogue
from meanvc_service.workers.capacity import Capacity, Kind, default_workers, usable_cores

BUSY_BATCH = 16  # what a worker near its limit gathers
TIMED_SAMPLES = 12800
_COSTS = TypeAdapter(dict[str, float])


def measured_capacity(
    catalogue: Catalogue, workers: int | None = None, fixed_streams: int | None = None
) -> Capacity:
    costs = {
        Kind(name, profile): cost
        for name, model in catalogue.loaded.items()
        for profile, cost in engine_costs(model).items()
    }
    judge, cores = catalogue.judge, usable_cores()
    yardstick = costs[Kind(judge.name, judge.manifest.profile().name)]
    served = {kind: cost for kind, cost in costs.items() if kind.model in catalogue.served}
    return Capacity(served, yardstick, cores, workers or default_workers(cores), fixed_streams)


def engine_costs(model: Model) -> dict[str, float]:
    """Cores a stream, by profile. The first call for a model prepares it, and takes seconds."""
    path = model.folder / f"costs-{hashlib.sha256(processor().encode()).hexdigest()[:8]}.json"
    with suppress(OSError, ValidationError):
        return _COSTS.validate_json(path.read_bytes())
    # In a process of its own, so that the gateway never holds a model's memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        costs = process.submit(measure_costs, model).result()
    with suppress(OSError):  # a read-only cache only means measuring at each start
        path.write_bytes(_COSTS.dump_json(costs))
    return costs


def measure_costs(model: Model) -> dict[str, float]:
    from meanvc_core.runtime.engine import Engine
    from meanvc_service.bench.steps import engine_step, time_steps

    engine = Engine(model, BUSY_BATCH)
    costs = {}
    for profile in model.manifest.profiles:
        with engine_step(engine, profile, BUSY_BATCH) as step:
            # The result is kept, so it must not reflect whatever else was starting at the time.
            seconds = min(
                time_steps([step], count=max(TIMED_SAMPLES // profile.chunk_samples, 5))[0]
            )
        costs[profile.name] = seconds / BUSY_BATCH / (profile.chunk_samples / SAMPLE_RATE)
    return costs


def processor() -> str:
    with suppress(OSError):
        about = Path("/proc/cpuinfo").read_text()
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", about, re.MULTILINE))
        if name := fields.get("model name"):
            return f"{name} (family {fields.get('cpu family')}, model {fields.get('model')})"
    return platform.machine()
