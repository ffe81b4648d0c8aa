"""Converts audio in this process, with no server."""

import threading
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from meanvc_core.audio.segments import convert_blocks
from meanvc_core.runtime.bundle import Profile
from meanvc_core.runtime.engine import Engine
from meanvc_core.runtime.enrolment import Reference, finish
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.timbre import Timbre
from meanvc_core.units import Samples


class OfflineConverter:
    """One engine a core, each on a thread: ONNX Runtime works outside the interpreter's lock."""

    def __init__(self, model: Model, profile: Profile, cores: int = 1) -> None:
        self._model, self._profile, self._cores = model, profile, cores
        self._threads = ThreadPoolExecutor(cores)
        self._own = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def enrol(self, reference: Reference) -> Timbre:
        return self._threads.submit(lambda: finish(self._engine().enrol(reference))).result().timbre

    def convert(
        self,
        blocks: Iterable[Samples],
        timbre: Timbre,
        semitones: float = 0,
        seed: int | None = None,
    ) -> Generator[Samples, None, None]:
        """Blocks of 16 kHz mono in, and as many samples out. Several threads may call this."""

        def run(chunks: Samples, seed: int | None) -> Samples:
            engine = self._engine()
            slot = engine.open(timbre, self._profile, semitones, seed)
            size = self._profile.bulk_samples
            steps = np.split(chunks, range(size, len(chunks), size))
            converted = np.concatenate([engine.step([slot], step[None])[0] for step in steps])
            engine.close(slot)
            return converted

        def submit(chunks: Samples, seed: int | None) -> Future[Samples]:
            return self._threads.submit(run, chunks, seed)

        return convert_blocks(blocks, submit, self._profile, seed, self._cores)

    def _engine(self) -> Engine:
        if not hasattr(self._own, "engine"):
            self._own.engine = Engine(self._model, slot_count=1, profiles=[self._profile])
        engine: Engine = self._own.engine
        return engine
