"""Where each stream's past lives between steps.

A layer's past is a ring of rows in a table that all slots share. A graph gathers just the rows
that it needs, straight from the table, and returns just the new ones. State is never shifted,
stacked or unstacked, and its size is fixed.
"""

from functools import lru_cache
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

PAST, VOICE = "past.", "voice."  # prefixes of the graph inputs that are tables
CARRIED = "carried."  # of state that is read before it is made, and so is passed whole

Indices: TypeAlias = NDArray[np.int64]


class Geometry(NamedTuple):
    """The shape of a layer's windows: see `meanvc_core.nn.sequence.windows`."""

    size: int
    dilation: int
    stride: int
    rows_per_token: int

    @classmethod
    def from_key(cls, key: str) -> Self:
        return cls(*map(int, key.split("_")))

    @property
    def key(self) -> str:
        return "_".join(map(str, self))

    @property
    def depth(self) -> int:
        return (self.size - 1) * self.dilation + 1 - self.stride


class Plan(NamedTuple):
    """Rows of one slot's ring for a step, listed for each token position modulo the depth."""

    fetch: Indices  # [depth, rows]: the past that the step reads
    store: Indices  # [depth, rows]: where its last rows go
    pick: Indices  # [windows, size]: each window, within the fetched rows followed by the new


@lru_cache(maxsize=1024)
def plan(geometry: Geometry, tokens: int) -> Plan:
    length, depth = tokens * geometry.rows_per_token, geometry.depth
    starts = np.arange(0, length, geometry.stride) - depth
    wanted = starts[:, None] + geometry.dilation * np.arange(geometry.size)
    past, new = np.unique(wanted[wanted < 0]), np.arange(length)
    heads = np.arange(depth)[:, None] * geometry.rows_per_token
    pick = np.searchsorted(np.concatenate([past, new]), wanted)
    return Plan((heads + past) % depth, (heads + new[-depth:]) % depth, pick)
