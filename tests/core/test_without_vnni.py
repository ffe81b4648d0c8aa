"""Valgrind's processor has AVX2 but no VNNI, so its byte products can saturate."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx_ir as ir
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

from meanvc_core.lowering.int8 import as_bytes
from tests.support import require

ROW_COUNTS, INPUTS = (1, 2, 7, 32), 1031  # each count has a kernel, and long rows are split
RUN_PRODUCTS = """
import sys
import numpy as np
from onnxruntime import InferenceSession

graph, result, inputs, *counts = sys.argv[1:]
run = InferenceSession(graph).run
sums = [run(None, {"x": np.full((int(rows), int(inputs)), 255, np.uint8)})[0] for rows in counts]
np.save(result, np.concatenate(sums))
"""


@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-8, 8, width=32))
)
def test_weights_are_within_half_a_step_and_no_pair_overflows(matrix):
    columns, steps = as_bytes(matrix)
    assert (abs(columns * steps - matrix.T) <= 0.501 * steps).all()
    assert (255 * abs(columns[:-1:2].astype(int) + columns[1::2]) < 2**15).all()


def test_the_largest_inputs_give_exact_sums(tmp_path):
    require(platform.machine() == "x86_64", "only x86 processors saturate")
    require(shutil.which("valgrind"), "valgrind is not installed")
    matrix = np.random.default_rng(0).uniform(-1, 1, (64, INPUTS))
    columns = np.hstack([as_bytes(matrix)[0], np.round(127 * matrix.T).astype(np.int8)])
    x, sums = ir.val("x", ir.DataType.UINT8, [None, INPUTS]), ir.val("sums", ir.DataType.INT32)
    weights = ir.val("weights", const_value=ir.tensor(columns, name="weights"))
    product = ir.node("MatMulInteger", [x, weights], outputs=[sums])
    graph = ir.Graph([x], [sums], nodes=[product], initializers=[weights], opset_imports={"": 23})
    ir.save(ir.Model(graph, ir_version=10), tmp_path / "graph.onnx")

    emulated = ["valgrind", "--tool=none", "-q", sys.executable, "-c", RUN_PRODUCTS]
    arguments = "graph.onnx", "sums.npy", INPUTS, *ROW_COUNTS
    subprocess.run([*emulated, *map(str, arguments)], check=True, cwd=tmp_path)
    ours, plain = np.hsplit(np.load(tmp_path / "sums.npy") - 255 * columns.sum(0), 2)
    assert_array_equal(ours, 0)
    assert plain.any()
