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
from meanvc_service.workers.capacity import Capacity, Costs, Kind, default_workers, usable_cores

BUSY_BATCH = 16  # what a worker near its limit gathers
TIMED_SAMPLES = 12800
SHARE_OF_A_CHUNK = 0.3  # that one step of a heavier model may take
_COSTS = TypeAdapter(dict[str, float])


def measured_capacity(
    catalogue: Catalogue, workers: int | None = None, fixed_streams: int | None = None
) -> Capacity:
    served, judge, cores = catalogue.served.values(), catalogue.judge, usable_cores()
    shortest = min(profile.chunk_samples for model in served for profile in model.manifest.profiles)
    costs: Costs = {}
    limits: dict[Kind, int] = {}
    for model in served:
        measured, first = engine_costs(model), model.manifest.profile()
        if model.manifest.flow and first.chunk_samples > shortest:
            # Beside streams that cannot wait for a full batch, it costs more.
            fitting = SHARE_OF_A_CHUNK * shortest / (measured[first.name] * first.chunk_samples)
            limit = min(max(int(fitting), 1), BUSY_BATCH)
            measured = engine_costs(model, limit)
            limits |= {Kind(model.name, profile): limit for profile in measured}
        costs |= {Kind(model.name, profile): cost for profile, cost in measured.items()}
    name = judge.manifest.profile().name
    yardstick = costs.get(Kind(judge.name, name)) or engine_costs(judge)[name]
    workers = workers or default_workers(cores)
    return Capacity(costs, yardstick, cores, workers, fixed_streams, limits)


def engine_costs(model: Model, batch: int = BUSY_BATCH) -> dict[str, float]:
    """Cores a stream, by profile. The first call for a model prepares it, and takes seconds."""
    machine = hashlib.sha256(processor().encode()).hexdigest()[:8]
    path = model.folder / f"costs-{machine}-{batch}.json"
    with suppress(OSError, ValidationError):
        return _COSTS.validate_json(path.read_bytes())
    # In a process of its own, so that the gateway never holds a model's memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        costs = process.submit(measure_costs, model, batch).result()
    with suppress(OSError):  # a read-only cache only means measuring at each start
        path.write_bytes(_COSTS.dump_json(costs))
    return costs


def measure_costs(model: Model, batch: int) -> dict[str, float]:
    from meanvc_core.runtime.engine import Engine
    from meanvc_service.bench.steps import engine_step, time_steps

    engine = Engine(model, batch)
    costs = {}
    for profile in model.manifest.profiles:
        with engine_step(engine, profile, batch) as step:
            # The result is kept, so it must not reflect whatever else was starting at the time.
            seconds = min(
                time_steps([step], count=max(TIMED_SAMPLES // profile.chunk_samples, 5))[0]
            )
        costs[profile.name] = seconds / batch / (profile.chunk_samples / SAMPLE_RATE)
    return costs


def processor() -> str:
    with suppress(OSError):
        about = Path("/proc/cpuinfo").read_text()
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", about, re.MULTILINE))
        if name := fields.get("model name"):
            return f"{name} (family {fields.get('cpu family')}, model {fields.get('model')})"
    return platform.machine()
