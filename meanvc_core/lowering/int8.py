"""Linear layers in int8. No scale depends on more than one row, so no stream affects another."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from meanvc_core.lowering.editor import Editor

MICROSOFT = "com.microsoft"
# A channel this far above the typical one leaves too few levels for the rest under a fixed scale.
OUTLIER_RATIO = 24


def quantise(editor: Editor, weight: ir.Value, matrix: NDArray[Any], seen: NDArray[Any]) -> None:
    """Replace each x @ weight.T + bias. `seen` is each input channel's least and greatest value,
    or infinite where they are not known. A third row is its mean, which then bypasses int8.
    """
    centre = seen[2] if len(seen) > 2 else None
    if centre is not None:
        seen, share = seen[:2] - centre, editor.constant(matrix @ centre)
    peaks = np.abs(seen).max(0).clip(min=0.05)
    by_row = np.isinf(peaks).any() or peaks.max() > OUTLIER_RATIO * np.median(peaks)
    if by_row:
        low, high = -1.0, 1.0
    else:
        # SmoothQuant (Xiao et al., 2023): the weights take over half of each channel's range.
        smoothing = np.sqrt(peaks)
        matrix, seen = matrix * smoothing, seen / smoothing
        low, high = min(seen.min(), 0), max(seen.max(), 1e-6)
    step = (high - low) / 255
    scale, zero = editor.constant(step), editor.constant(round(-low / step), np.uint8)
    whole_steps, column_steps = as_bytes(matrix)
    columns = editor.constant(whole_steps, np.int8)
    columns.name = f"{weight.name}.int8"

    def multiply(x: ir.Value, shape: ir.Shape | None, bias: ir.Value | None) -> ir.Value:
        levels = editor.op("QuantizeLinear", x, scale, zero)
        levels.shape, levels.dtype = shape, ir.DataType.UINT8
        inputs = levels, columns, scale, editor.constant(column_steps), zero, None, bias
        return editor.op("MatMulIntegerToFloat", *inputs, domain=MICROSOFT)

    for product in [node for turn in weight.consumers() for node in turn.outputs[0].consumers()]:
        (add,) = product.outputs[0].consumers()
        x, bias = product.inputs[0], add.inputs[1]
        assert x is not None
        shape = x.shape
        if centre is not None:
            x, bias = editor.op("Add", x, editor.constant(-centre)), editor.op("Add", bias, share)
        if by_row:
            # Each row is scaled by its own peak, which takes four more passes over it.
            peak = editor.op("ReduceMax", editor.op("Abs", x), editor.constant([-1], np.int64))
            peak = editor.op("Add", peak, editor.constant(1e-12))
            y = editor.op("Mul", multiply(editor.op("Div", x, peak), shape, None), peak)
            y = editor.op("Add", y, bias)
        else:
            y = multiply(editor.op("Mul", x, editor.constant(1 / smoothing)), shape, bias)
        y.shape, y.type = add.outputs[0].shape, add.outputs[0].type
        add.outputs[0].replace_all_uses_with(y, replace_graph_outputs=True)


def as_bytes(matrix: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Of [outputs, inputs]: its transpose in whole steps, and each output's step.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits. That is exact if
    their weights sum to no more than 128, which costs far less than a bit off every weight.
    """
    pairs = np.add.reduceat(matrix, range(0, matrix.shape[1], 2), axis=1)
    steps = np.abs(np.hstack([matrix, pairs])).max(1).astype(np.float32).clip(min=1e-12) / 127
    return np.round(matrix.T / steps).astype(np.int8), steps
