"""What the benchmarks share."""

import statistics
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from meanvc_core.audio.writing import write_audio
from meanvc_core.units import SAMPLE_RATE, Samples


class Bench(NamedTuple):
    scratch: Path
    speech_folder: Path
    speech: Samples
    soak_minutes: float

    def clip(self, seconds: float) -> Samples:
        return np.resize(self.speech, round(seconds * SAMPLE_RATE))

    def file(self, seconds: float) -> Path:
        with (path := self.scratch / f"{seconds}.wav").open("wb") as file:
            write_audio(file, self.clip(seconds), "wav")
        return path


def seconds_for(action, repeats: int = 1) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def megabytes(process: psutil.Process) -> float:
    return process.memory_info().rss / 1e6


def gateway_and_worker(server) -> list[psutil.Process]:
    return [psutil.Process(server.process.pid), server.workers[0]]


def memory(values) -> str:
    return "gateway {:.0f} MB, worker {:.0f} MB".format(*values)


@contextmanager
def peak_megabytes(processes: list[psutil.Process]):
    peaks, stop = [0.0] * len(processes), threading.Event()

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while not stop.wait(0.05):
                peaks[:] = map(max, peaks, map(megabytes, processes))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        stop.set()
        watcher.join()
