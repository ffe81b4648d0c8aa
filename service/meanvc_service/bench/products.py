"""The ceiling: a step's int8 matrix products, with nothing between them."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from meanvc_core.runtime.bundle import Profile, synthesis_graph
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.session import open_session
from meanvc_core.units import FRAMES_PER_TOKEN, TOKEN_SAMPLES
from meanvc_service.bench.steps import Step

FRAME_RATE_NETWORK = "vocoder."  # the others have a row a token


class BareProducts:
    """The same weights and row counts as the engine's, through ONNX Runtime's MatMulInteger."""

    def __init__(self, model: Model, profile: Profile) -> None:
        graph = ir.Graph([], [], nodes=[], opset_imports={"": 23})
        self._chunk_shapes: dict[str, tuple[int, int]] = {}
        for product, rows in _products(model, profile):
            self._add(graph, product, rows)
        with tempfile.TemporaryDirectory() as scratch:
            ir.save(ir.Model(graph, ir_version=10), path := Path(scratch, "products.onnx"))
            self._session = open_session(path)

    def step(self, batch: int) -> Step:
        binding, random = self._session.io_binding(), np.random.default_rng(0)
        inputs = {
            name: random.integers(0, 256, (batch * rows, width), np.uint8)
            for name, (rows, width) in self._chunk_shapes.items()
        }
        for name, levels in inputs.items():
            binding.bind_cpu_input(name, levels)
        for output in self._session.get_outputs():
            binding.bind_output(output.name)
        return lambda: (self._session.run_with_iobinding(binding), inputs)  # keeps them alive

    def _add(self, graph: ir.Graph, product: ir.Node, rows: int) -> None:
        weights = product.inputs[1]
        assert weights is not None
        assert weights.const_value is not None
        matrix, name = weights.const_value.numpy(), f"weights.{len(graph.outputs)}"
        levels = ir.val(f"levels.{len(graph.outputs)}", ir.DataType.UINT8, [None, len(matrix)])
        graph.register_initializer(copy := ir.val(name, const_value=ir.tensor(matrix, name=name)))
        sums = ir.val(f"sums.{len(graph.outputs)}", ir.DataType.INT32)
        graph.append(ir.node("MatMulInteger", [levels, copy], outputs=[sums]))
        graph.inputs.append(levels)
        graph.outputs.append(sums)
        self._chunk_shapes[str(levels.name)] = rows, len(matrix)


def _products(model: Model, profile: Profile) -> Iterator[tuple[ir.Node, int]]:
    """Each that one chunk of one stream goes through, and its rows."""
    flow, runs = model.manifest.flow, {"analysis": 1.0, synthesis_graph(profile.name): 1.0}
    if flow:
        runs["decoder"] = flow.encoder_frames / flow.chunk_frames
    for name, count in runs.items():
        for node in ir.load(model.prepare() / f"{name}.onnx").graph:
            if node.op_type != "MatMulIntegerToFloat":
                continue
            levels, weights, *_ = node.inputs
            assert levels is not None
            assert weights is not None
            if flow:  # its graphs have fixed lengths
                assert levels.shape is not None
                rows = math.prod(size for size in levels.shape[:-1] if isinstance(size, int))
            else:
                rate = FRAMES_PER_TOKEN if str(weights.name).startswith(FRAME_RATE_NETWORK) else 1
                rows = rate * profile.chunk_samples // TOKEN_SAMPLES
            yield from [(node, round(rows * count / round(count)))] * round(count)
