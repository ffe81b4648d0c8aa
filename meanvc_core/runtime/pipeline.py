"""What an engine asks of each architecture."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from meanvc_core.runtime.bundle import Profile
from meanvc_core.runtime.enrolment import Enrolling, Reference
from meanvc_core.runtime.graph import Graph
from meanvc_core.runtime.limiter import Limiter
from meanvc_core.units import Samples


@dataclass(eq=False)
class Slot:
    """One stream's state, of a fixed size. The pipeline's part is row `index` of its tables."""

    index: int
    profile: Profile
    noise: np.random.Generator
    limiter: Limiter = field(default_factory=Limiter)


class Load(Protocol):
    def __call__(self, name: str, keep_memory: bool = True) -> Graph: ...


class Pipeline(Protocol):
    """Takes streams through a bundle's graphs. `Engine` describes each method."""

    voices: dict[str, Samples]  # a table for each tensor of a timbre

    @property
    def enrolment_graphs(self) -> tuple[Graph, ...]:
        """Loaded on first use."""

    def start(self, slot: Slot, log_pitch: float) -> None: ...

    def set_pitch(self, slot: Slot, log_pitch: float) -> None: ...

    def restart(self, slot: Slot) -> None: ...

    def step(self, slots: Sequence[Slot], audio: Samples) -> Samples: ...

    def enrol(self, reference: Reference, judge: bool, index: int) -> Enrolling: ...


def standard_noise(slots: Sequence[Slot], shape: tuple[int, ...]) -> Samples:
    """[streams, *shape], each row from its stream's own generator."""
    noise = np.empty((len(slots), *shape), np.float32)
    for slot, row in zip(slots, noise, strict=True):
        slot.noise.standard_normal(dtype=np.float32, out=row)
    return noise
