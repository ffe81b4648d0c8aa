"""How many streams this machine can keep on time."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from meanvc_core.units import SAMPLE_RATE

Transport: TypeAlias = Literal["websocket", "webrtc"]

# Past this share of a core, queues grow faster than throughput.
WORKER_UTILISATION, GATEWAY_UTILISATION = 0.75, 0.6
# The gateway's time for a stream, as a share of the yardstick.
TRANSPORT_SHARES, RESAMPLING_SHARE = {"websocket": 0.35, "webrtc": 2.4}, 0.35
ROUNDING = 1e-6


class Kind(NamedTuple):
    """Streams of one kind cost the same, and can share a step."""

    model: str
    profile: str


Costs: TypeAlias = dict[Kind, float]
"""Cores a stream. The default kind comes first."""


class Capacity(NamedTuple):
    engine_costs: Costs
    yardstick: float  # the cost of a `fast` stream of the default architecture
    cores: float
    workers: int
    fixed_streams: int | None = None
    batch_limits: Mapping[Kind, int] = {}  # while streams with shorter chunks are live

    def weight(self, kind: Kind, rate: int, transport: Transport) -> float:
        """A stream's load, where a default stream's is 1."""
        return self._measured_streams() * self._share(kind, rate, transport)

    @property
    def streams(self) -> int:
        """The load that the service takes."""
        return self.fixed_streams or max(math.floor(self._measured_streams()), 1)

    def streams_of(self, kind: Kind) -> int:
        return math.floor(self.streams / self.weight(kind, SAMPLE_RATE, "websocket") + ROUNDING)

    def _measured_streams(self) -> float:
        return 1 / self._share(next(iter(self.engine_costs)), SAMPLE_RATE, "websocket")

    def _share(self, kind: Kind, rate: int, transport: Transport) -> float:
        """Of whichever runs out first: the workers, the gateway, or the cores under both."""
        worker = self.engine_costs[kind]
        share = TRANSPORT_SHARES[transport] + RESAMPLING_SHARE * (rate != SAMPLE_RATE)
        gateway = share * self.yardstick
        return max(
            worker / (self.workers * WORKER_UTILISATION),
            gateway / GATEWAY_UTILISATION,
            (worker + gateway) / (self.cores * WORKER_UTILISATION),
        )


def default_workers(cores: float) -> int:
    """One a core once the gateway has its own. More than the quota allows would be throttled."""
    return max(math.floor(cores) - 1, 1)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores that this process may run on, or its container's CPU quota if that is less."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits: list[float] = [visible or 1]
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            limits += [quota / period] if quota > 0 else []
    return min(limits)
