"""Appending a pooled head to a graph, whose nodes and outputs all stay."""

from pathlib import Path

import torch
from onnx import ModelProto, helper

from jitkit_converters.onnx.file.signature import fed_inputs
from jitkit_converters.onnx.ops.dtypes import DTYPES
from jitkit_converters.onnx.writeback import edits
from jitkit_converters.onnx.writeback.source_file import OnnxSourceFile
from jitkit_converters.pooled_head import PooledHead
from jitkit_converters.protocol import Loaded

_AXES_AS_INPUT = {"ReduceMean": 18, "Unsqueeze": 13}
_FIRST_BROADCASTING_OPSET = 7


def write_with_head(loaded: Loaded, head: PooledHead, path: Path) -> None:
    assert isinstance(loaded.source_file, OnnxSourceFile)
    loaded.source_file.write_edited(loaded.module, path, None, lambda model, sites: _append(model, head))


def _append(model: ModelProto, head: PooledHead) -> None:
    graph, names = model.graph, edits.Names(model)
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    if opset < _FIRST_BROADCASTING_OPSET:
        raise NotImplementedError
    declared = graph.output[head.output].type.tensor_type

    def stored(name: str, value: torch.Tensor) -> str:
        edits.add_initializer(model, graph, name := names.new(name), value.detach().cpu())
        return name

    def node(kind: str, *inputs: str, name: str = "pooling", **attributes: object) -> str:
        if opset >= _AXES_AS_INPUT.get(kind, opset + 1):
            inputs = (*inputs, stored("pooling_axes", torch.tensor(attributes.pop("axes"))))
        graph.node.append(helper.make_node(kind, inputs, [name := names.new(name)], **attributes))  # type: ignore[arg-type]
        return name

    x = graph.output[head.output].name
    if head.first:
        x = node("Gather", x, stored("first_token", torch.tensor(0)), axis=1)
    elif head.mask is not None:
        mask = node("Unsqueeze", node("Cast", fed_inputs(graph)[head.mask].name, to=declared.elem_type), axes=[2])
        x = node("Div", node("ReduceMean", node("Mul", x, mask), axes=[1]), node("ReduceMean", mask, axes=[1]))
    elif head.axes:
        x = node("ReduceMean", x, axes=list(head.axes))
    tensors = [stored(f"classifier.{name}", p.to(DTYPES[declared.elem_type])) for name, p in head.named_parameters()]
    scores = node("Gemm", node("Flatten", x), *tensors, name="logits", transB=1)
    batch = next((axis.dim_param or axis.dim_value or None for axis in declared.shape.dim), None)
    graph.output.insert(0, helper.make_tensor_value_info(scores, declared.elem_type, [batch, head.out_features]))
