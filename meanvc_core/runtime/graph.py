"""One ONNX graph, with the state of every stream that runs through it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from meanvc_core.runtime.rings import CARRIED, PAST, Geometry, Indices, plan
from meanvc_core.units import Samples

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


class Graph:
    def __init__(self, session: "InferenceSession", slot_count: int) -> None:
        self._session = session
        self.input_shapes = {value.name: value.shape for value in session.get_inputs()}
        self._rings: dict[str, Samples] = {}
        self._ring_names: dict[Geometry, list[str]] = defaultdict(list)
        for name, shape in self.input_shapes.items():
            if name.startswith(PAST):
                geometry = Geometry.from_key(name.split(".")[1])
                self._rings[name] = np.zeros((slot_count * geometry.depth, shape[1]), np.float32)
                self._ring_names[geometry].append(name)
        self._carried = self.tables(CARRIED, slot_count)
        self._slot_count = slot_count
        self._keys = [(g, f"fetch.{g.key}", f"pick.{g.key}") for g in self._ring_names]
        self._results = [v.name for v in session.get_outputs() if not v.name.startswith("new.")]
        new_rows = [f"new.{name}" for names in self._ring_names.values() for name in names]
        self._outputs = self._results + new_rows

    def tables(self, prefix: str, slot_count: int) -> dict[str, Samples]:
        """Zeros for each input whose name starts so, with a row a slot."""
        return {
            name: np.zeros((slot_count, *shape[1:]), np.float32)
            for name, shape in self.input_shapes.items()
            if name.startswith(prefix)
        }

    def forget(self, slot: int) -> None:
        for ring in (*self._rings.values(), *self._carried.values()):
            ring.reshape(self._slot_count, -1)[slot] = 0

    def run(
        self, inputs: Mapping[str, NDArray[Any]], slots: Indices, positions: Indices, tokens: int
    ) -> dict[str, NDArray[Any]]:
        """Advance the streams in `slots`, which have read `positions` tokens, by `tokens`."""
        feed = {**self._rings, **inputs}
        feed.update((name, table[slots]) for name, table in self._carried.items())
        stores = []
        for geometry, fetch_name, pick_name in self._keys:
            fetch, store, feed[pick_name] = plan(geometry, tokens)
            heads, first_rows = positions % len(fetch), slots[:, None] * len(fetch)
            feed[fetch_name] = first_rows + fetch[heads]
            stores.append(first_rows + store[heads])
        outputs = iter(self._session.run(self._outputs, feed))
        results = dict(zip(self._results, outputs, strict=False))
        for rows, names in zip(stores, self._ring_names.values(), strict=True):
            for name in names:
                self._rings[name][rows] = next(outputs)[:, -rows.shape[1] :]
        for name, table in self._carried.items():
            table[slots] = results.pop(f"next.{name}")
        return results
