"""Traces a function of a model's layers into an ONNX graph that holds no weights."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import TypeAlias

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.export import Dim

from meanvc_core.nn.basis import Basis

Tensors: TypeAlias = dict[str, Tensor]
Stage: TypeAlias = Callable[[Tensors], Tensors]
Lengths: TypeAlias = Mapping[str, int]

BATCH = 3  # of traced examples


class _Traced(nn.Module):
    def __init__(self, model: nn.Module, stage: Stage) -> None:
        super().__init__()
        self.model, self.stage = model, stage

    def forward(self, inputs: Tensors) -> Tensors:
        return self.stage(inputs)


def trace(
    model: nn.Module, stage: Stage, example: Tensors, lengths: Lengths, tokens_per_chunk: int = 1
) -> ir.Model:
    """The graph takes any batch. Inputs in `lengths` take any number of chunks of so many rows."""
    batch, chunks = Dim("batch"), Dim("chunks")
    shapes: dict[str, dict[int, Dim]] = {key: {0: batch} for key in example}
    for key, rows in lengths.items():
        shapes[key][1] = chunks if rows == 1 else rows * chunks
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's own deprecations
        program = torch.onnx.export(
            _Traced(model, stage).eval(),
            kwargs={"inputs": example},
            input_names=list(example),
            output_names=list(stage(example)),
            dynamic_shapes={"inputs": shapes},
            opset_version=23,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    _unbind_weights(program.model.graph, model)
    _note_row_rates(program.model.graph, tokens_per_chunk)
    onnxscript.optimizer.optimize(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # it holds source paths
    return program.model


def _unbind_weights(graph: ir.Graph, model: nn.Module) -> None:
    """Turn weights and bases into named inputs, so that a bundle holds each weight once."""
    names = {f"model.{key}": key for key in model.state_dict()}
    for key, module in model.named_modules():
        if isinstance(module, Basis):
            names[f"model.{key}.matrix"] = f"basis.{module.name}"
    for key in sorted(names.keys() & graph.initializers.keys()):
        value = graph.initializers.pop(key)
        value.name, value.const_value = names[key], None
        if value.uses():
            graph.inputs.append(value)


def _note_row_rates(graph: ir.Graph, chunk: int) -> None:
    """Tell each Windows node how many rows it takes for each token."""
    for node in graph:
        if node.op_type == "Windows":
            assert node.inputs[0] is not None
            shape = node.inputs[0].shape
            assert shape is not None
            rows = shape.evaluate(dict.fromkeys(shape.free_symbols(), 1))[1]  # in one chunk
            assert isinstance(rows, int)
            node.attributes.add(ir.AttrInt64("rows_per_token", rows // chunk))
