"""Rewrites that leave a step fewer operators to run."""

import numpy as np
import onnx_ir as ir

from meanvc_core.lowering.editor import Editor


def absorb_into_norm(editor: Editor, norm: ir.Node) -> None:
    """Fold constant factors and shifts that follow a layer norm into it: int8 smoothing, and the
    modulation of a fixed time.
    """
    output = norm.outputs[0]
    while len(readers := output.consumers()) == 1 and not output.is_graph_output():
        (reader,) = readers
        operand = reader.inputs[-1]
        if reader.op_type not in ("Mul", "Add") or operand is None or operand.const_value is None:
            return
        vector = editor.constant(operand.const_value.numpy().ravel())
        if reader.op_type == "Mul":
            norm.replace_input_with(1, editor.op("Mul", norm.inputs[1], vector))
        if len(norm.inputs) > 2:
            norm.replace_input_with(2, editor.op(reader.op_type, norm.inputs[2], vector))
        elif reader.op_type == "Add":
            norm.resize_inputs(3)
            norm.replace_input_with(2, vector)
        reader.outputs[0].replace_all_uses_with(output)
        editor.graph.remove(reader, safe=True)


def fix_reshape(editor: Editor, reshape: ir.Node) -> None:
    """Give the shape as a constant, in which 0 keeps an axis and -1 takes what is left."""
    source, after = reshape.inputs[0], reshape.outputs[0].shape
    if source is None or source.shape is None or after is None:
        return
    kept = {
        axis for axis, sizes in enumerate(zip(source.shape, after, strict=False)) if _same(*sizes)
    }
    shape = [
        size if isinstance(size, int) else 0 if axis in kept else -1
        for axis, size in enumerate(after)
    ]
    if shape.count(-1) <= 1:
        reshape.replace_input_with(1, editor.constant(shape, np.int64))
        reshape.attributes.pop("allowzero", None)


def _same(first: int | ir.SymbolicDim, second: int | ir.SymbolicDim) -> bool:
    return first == second and getattr(first, "value", first) is not None
